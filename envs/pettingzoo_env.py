"""Any game as a PettingZoo env. The agents are agent_0, agent_1, ..., and each receives the team's reward."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.utils.seeding import np_random
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils.conversions import parallel_to_aec_wrapper

from mafqi.envs.checks import format_briefly, validate_integer
from mafqi.envs.episode import RENDER_FPS, RENDER_MODES, Episode, get_start_states, make_unit_box
from mafqi.envs.errors import InputError, make_unknown_error
from mafqi.envs.game import Array, Game
from mafqi.envs.registry import resolve_game

Infos = dict[str, dict[str, Any]]
_INTEGER_TYPES = frozenset([int, np.int64, np.int32])  # actions of these types skip the general validation


class GameEnv(ParallelEnv[str, Array, Any]):
    """The parallel env of `game`, which is a Game, or an id with its parameters in `params`."""

    def __init__(self, game: Game | str, render_mode: str | None = None, **params: Any) -> None:
        self.game = resolve_game(game, **params)
        self._episode = Episode(self.game, render_mode)
        self.render_mode = render_mode
        name = game if isinstance(game, str) else type(game).__name__
        self.metadata = {"name": name, "render_modes": RENDER_MODES, "render_fps": RENDER_FPS}
        self.max_cycles = self.game.max_cycles
        self.possible_agents = [f"agent_{i}" for i in range(self.game.n_agents)]
        self.agents = []
        self._action_counts = dict(zip(self.possible_agents, self.game.action_counts, strict=True))
        self.observation_spaces = {agent: make_unit_box(self.game.obs_dim) for agent in self._action_counts}
        self.action_spaces = {agent: Discrete(count) for agent, count in self._action_counts.items()}
        self.state_space: Box = make_unit_box(self.game.n_agents * self.game.state_dim)
        self._rng: np.random.Generator | None = None  # created in reset, so unpickled envs differ

    def observation_space(self, agent: str) -> Any:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Any:
        return self.action_spaces[agent]

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Array], Infos]:
        """Start an episode. `options["state"]`, of shape (N, d), sets the initial state."""
        start_state = get_start_states(self.game, options, ())
        if seed is not None or self._rng is None:
            self._rng, _ = np_random(None if seed is None else validate_integer("seed", seed, 0))
        self._episode.reset(start_state, self._rng)
        self.agents = self.possible_agents[:]
        return self._get_observations(), {agent: {} for agent in self.agents}

    def step(
        self, actions: dict[str, Any]
    ) -> tuple[dict[str, Array], dict[str, float], dict[str, bool], dict[str, bool], Infos]:
        self._episode.require_running()
        assert self._rng is not None
        joint_action = np.array([self._get_joint_action(actions)])
        reward, terminated, truncated = self._episode.step(joint_action, self._rng, self.max_cycles)
        if terminated or truncated:
            self.agents = []
        agents = self.possible_agents
        return (
            self._get_observations(),
            dict.fromkeys(agents, reward),
            dict.fromkeys(agents, terminated),
            dict.fromkeys(agents, truncated),
            {agent: {} for agent in agents},
        )

    def state(self) -> Array:
        return self._episode.state.flatten()

    def render(self) -> Array | None:
        return self._episode.render()

    def close(self) -> None:
        self._episode.close()

    def check_action(self, agent: str, action: Any) -> int:
        """Validate the `action` of `agent`, and return it as an int."""
        count = self._action_counts[agent]
        scalar = action.item() if getattr(action, "shape", None) == () else action
        if isinstance(scalar, float):  # `integer` accepts 1.0, but a Discrete space does not contain it
            raise InputError(f"The action of {agent} must be an integer from 0 to {count - 1}, not {scalar}.")
        return validate_integer(f"The action of {agent}", scalar, 0, count - 1)

    def _get_joint_action(self, actions: Mapping[str, Any]) -> list[int]:
        if type(actions) is not dict and not isinstance(actions, Mapping):  # the first test is faster
            raise InputError(f"Actions must be a dict from agent to action, not {format_briefly(actions)}.")
        if actions.keys() != self._action_counts.keys():
            for agent in actions:
                if agent not in self._action_counts:
                    raise make_unknown_error("agent", agent, self._action_counts)
            missing = ", ".join(agent for agent in self._action_counts if agent not in actions)
            raise InputError(f"No action for {missing}. Every agent acts on every step.")
        joint_action = []
        for agent, count in self._action_counts.items():
            action = actions[agent]
            is_valid = type(action) in _INTEGER_TYPES and 0 <= (index := int(action)) < count
            joint_action.append(index if is_valid else self.check_action(agent, action))
        return joint_action

    def _get_observations(self) -> dict[str, Array]:
        observations = self.game.observations(self._episode.state)
        return {agent: observations[0, i] for i, agent in enumerate(self.possible_agents)}


class _AECGameEnv(parallel_to_aec_wrapper[str, Array, Any]):
    """PettingZoo's conversion, except that an invalid action raises on that agent's turn, not the last."""

    env: GameEnv

    def __init__(self, env: GameEnv) -> None:
        super().__init__(env)
        self.agents = []

    def last(self, observe: bool = True) -> Any:
        self.env.state()  # raises before the first reset
        return super().last(observe)  # type: ignore[no-untyped-call]

    def agent_iter(self, max_iter: int = 2**63) -> Any:
        self.env.state()  # raises before the first reset, when the loop would be empty
        return super().agent_iter(max_iter)

    def step(self, action: Any) -> None:
        if not self.agents:
            raise InputError("No episode is running. Call reset() before step().")
        agent = self.agent_selection
        if not (self.terminations[agent] or self.truncations[agent]):
            action = self.env.check_action(agent, action)
        elif action is not None:
            raise InputError(f"The episode has ended for {agent}. Step it with None, or call reset().")
        super().step(action)


def make_aec_env(game: Game | str, **params: Any) -> AECEnv[str, Array, Any]:
    """Create the AEC env of `game`. The game steps once every agent has chosen its action."""
    return _AECGameEnv(GameEnv(game, **params))
