"""A game as a vector env. All of its envs are stepped in one NumPy call."""

import json

import numpy as np
import torch
from torch import Tensor

from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.agents.adapters.vector_env import TimeStep
from mafqi.envs import Game
from mafqi.envs.game import Array


class GameVectorEnv:
    def __init__(
        self, game: Game, num_envs: int, with_state: bool = False, device: torch.device | str = "cpu"
    ) -> None:
        self.game, self.num_envs, self.with_state, self.device = game, num_envs, with_state, device
        self.spec = TeamSpec.from_game(game)
        self._action_mask = self._to_tensor(self.spec.action_mask).expand(num_envs, -1, -1)
        self._agent_mask = self._action_mask.any(2)
        self._rng = np.random.default_rng(0)
        self._last_step: tuple[Array, ...] = ()  # the previous states and the actions, for rendering

    def reset(self, seed: int) -> TimeStep:
        self._rng = np.random.default_rng(seed)
        return self.reset_to(self.game.start_states(self.num_envs, self._rng))

    def reset_to(self, states: Array) -> TimeStep:
        """Start an episode in each of `states`, with axes (env, agent, dimension)."""
        self._states, self._episode_steps = states, np.zeros(self.num_envs, np.int64)
        return self._observe_start()

    def reset_envs(self, env_mask: Tensor) -> TimeStep:
        mask = env_mask.cpu().numpy()
        self._states = self._states.copy()
        self._states[mask] = self.game.start_states(int(mask.sum()), self._rng)
        self._episode_steps = self._episode_steps * ~mask
        return self._observe_start()

    def step(self, actions: Tensor) -> TimeStep:
        self._last_step = self._states, actions.cpu().numpy()
        self._states, reward, terminated = self.game.step(*self._last_step, self._rng)
        self._episode_steps = self._episode_steps + 1
        return self._observe(reward, terminated, (self._episode_steps >= self.game.max_cycles) & ~terminated)

    def render(self) -> Array:
        from mafqi.envs.render import render_frame  # it imports Matplotlib

        last_step = [array[0] for array in self._last_step if self._episode_steps[0]]
        return render_frame(self.game, self._states[0], *last_step)

    def close(self) -> None:
        pass

    def state_dict(self) -> dict[str, Tensor]:
        rng_state = json.dumps(self._rng.bit_generator.state).encode()
        return {
            "states": torch.tensor(self._states),
            "episode_steps": torch.tensor(self._episode_steps),
            "rng": torch.tensor(list(rng_state), dtype=torch.uint8),
        }

    def load_state_dict(self, state: dict[str, Tensor]) -> TimeStep:
        """Continue the saved episodes, and return their current observations."""
        self._states, self._episode_steps = state["states"].numpy(), state["episode_steps"].numpy()
        self._rng.bit_generator.state = json.loads(bytes(state["rng"].tolist()))
        return self._observe_start()

    def _observe_start(self) -> TimeStep:
        return self._observe(np.zeros(self.num_envs), *np.zeros((2, self.num_envs), bool))

    def _observe(self, reward: Array, terminated: Array, truncated: Array) -> TimeStep:
        state = self._states.reshape(self.num_envs, -1)[:, : None if self.with_state else 0]
        team_reward = self._to_tensor(reward.astype(np.float64))
        return TimeStep(
            observations=self._to_tensor(np.array(self.game.observations(self._states), np.float32)),
            action_mask=self._action_mask,
            agent_mask=self._agent_mask,
            state=self._to_tensor(state.astype(np.float32)),
            reward=team_reward,
            terminated=self._to_tensor(terminated),
            truncated=self._to_tensor(truncated),
            agent_rewards=team_reward[:, None].expand_as(self._agent_mask),
            info={},
        )

    def _to_tensor(self, array: Array) -> Tensor:
        return torch.as_tensor(array, device=self.device)
