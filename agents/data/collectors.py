"""The sources of the learner's transitions: play, or a fixed distribution. A log needs no collector."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mafqi.agents.adapters.game import GameVectorEnv
from mafqi.agents.data.actor import Actor, Rollout, check_finite, draw_seed, make_first_rows
from mafqi.agents.data.replay import Rows
from mafqi.agents.networks.agents import Agents
from mafqi.envs import Game
from mafqi.envs.errors import InputError
from mafqi.envs.game import Array

Sigma = Callable[[int, np.random.Generator], tuple[Array, Array]]


class Collector:
    """Collects nothing, which suits a buffer that already holds a log."""

    def collect(
        self,
        agents: Agents,
        steps_per_env: int,
        epsilon: float,
        generator: torch.Generator,
        temperature: float,
    ) -> Rollout | None:
        return None

    def state_dict(self) -> dict[str, Tensor]:
        return {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        pass

    def close(self) -> None:
        pass


class ActorCollector(Collector):
    """Epsilon-greedy play. Only a game's episodes can be saved; elsewhere a resumed run starts new ones."""

    def __init__(self, make_actor: Callable[[], Actor]) -> None:
        self._make_actor = make_actor

    @cached_property
    def actor(self) -> Actor:
        """Made on first use, so that a run that has nothing left to do starts no workers."""
        return self._make_actor()

    def collect(
        self,
        agents: Agents,
        steps_per_env: int,
        epsilon: float,
        generator: torch.Generator,
        temperature: float,
    ) -> Rollout:
        return self.actor.run(agents, steps_per_env, epsilon, generator, temperature)

    def state_dict(self) -> dict[str, Tensor]:
        actor = vars(self).get("actor")
        if not (actor and actor.time_step and isinstance(actor.env, GameVectorEnv)):
            return {}
        hidden_state = {} if actor.hidden_state is None else {"hidden_state": actor.hidden_state}
        return actor.env.state_dict() | hidden_state | {"total_reward": actor.total_reward}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        if state and isinstance(env := self.actor.env, GameVectorEnv):
            on_device = {name: tensor.to(env.device) for name, tensor in state.items()}
            self.actor.time_step, self.actor.hidden_state = (
                env.load_state_dict(state),
                on_device.get("hidden_state"),
            )
            self.actor.episode_step, self.actor.total_reward = (
                on_device["episode_steps"],
                on_device["total_reward"],
            )
            self.actor.agent_returns = self.actor.total_reward[:, None].expand(-1, env.spec.n_agents)

    def close(self) -> None:
        if actor := vars(self).pop("actor", None):
            actor.env.close()


class SigmaCollector(Collector):
    """One independent transition per env, with (s, a) from `sigma`, which is uniform unless given."""

    def __init__(self, env: GameVectorEnv, sigma: Sigma | None) -> None:
        self.env, self.sigma = env, sigma

    def collect(
        self,
        agents: Agents,
        steps_per_env: int,
        epsilon: float,
        generator: torch.Generator,
        temperature: float,
    ) -> Rollout:
        self.env.reset(draw_seed(generator))  # seeds the transitions' noise
        states, actions = _draw_pairs(self.env.game, self.sigma, self.env.num_envs, draw_seed(generator))
        first_rows = make_first_rows(self.env.reset_to(states))
        taken = torch.tensor(actions, dtype=torch.int64, device=self.env.device)
        step = self.env.step(taken)
        last_rows = Rows(*step[:4], taken, step.reward, step.terminated, first_rows.episode_step + 1)
        rows = Rows(*(torch.stack(pair, 1) for pair in zip(first_rows, last_rows, strict=True)))
        check_finite(rows, self.env.spec.names)
        return Rollout(rows, torch.ones_like(rows.terminated), [])


def _draw_pairs(game: Game, sigma: Sigma | None, count: int, seed: int) -> tuple[Array, Array]:
    rng = np.random.default_rng(seed)
    if sigma is None:
        return game.sample_states(count, rng), game.sample_actions(count, rng)
    states, actions = map(np.asarray, sigma(count, rng))
    shape = (count, game.n_agents, game.state_dim)
    if states.shape != shape or actions.shape != shape[:2] or actions.dtype.kind not in "iu":
        raise InputError(f"sigma(n, rng) must return states {shape} and integer actions {shape[:2]}.")
    if not (
        ((states >= 0) & (states <= 1)).all() and ((actions >= 0) & (actions < game.action_counts)).all()
    ):
        raise InputError(f"sigma must draw states in [0, 1] and actions below {game.action_counts}.")
    return states, actions
