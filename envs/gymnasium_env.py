"""Any game as a Gymnasium env, in which one controller observes the whole state and chooses every action."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from mafqi.envs.checks import format_briefly, validate_integer
from mafqi.envs.episode import (
    RENDER_FPS,
    RENDER_MODES,
    Episode,
    check_render_mode,
    get_start_states,
    make_unit_box,
)
from mafqi.envs.errors import InputError, make_unknown_error
from mafqi.envs.game import Array, Game
from mafqi.envs.registry import resolve_game

MAX_JOINT_ACTIONS = 1 << 24


class JointActionSpace(Discrete):
    """One index per joint action, in row-major order. A saved model keeps `action_counts` with its space."""

    def __init__(self, action_counts: tuple[int, ...]) -> None:
        if math.prod(action_counts) > MAX_JOINT_ACTIONS:
            raise InputError(
                f"joint_actions=True supports at most {MAX_JOINT_ACTIONS:,} joint actions, and these "
                f"{len(action_counts)} agents have more. Use fewer agents, or joint_actions=False."
            )
        super().__init__(math.prod(action_counts))
        self.action_counts = action_counts

    def decode_actions(self, indices: Any, shape: tuple[int, ...]) -> Array:
        """Validate `indices` against `shape`, and return each agent's action, (*shape, N)."""
        array = np.asarray(indices)
        if array.shape != shape or array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= self.n:
            raise InputError(
                f"Joint actions must be integers from 0 to {self.n - 1} with shape {shape}, "
                f"not {format_briefly(indices)}."
            )
        return np.stack(np.unravel_index(array, self.action_counts), axis=-1)


def _make_action_space(game: Game, joint_actions: bool) -> Any:
    if not isinstance(joint_actions, bool):
        raise InputError(f"joint_actions must be True or False, not {format_briefly(joint_actions)}.")
    return JointActionSpace(game.action_counts) if joint_actions else MultiDiscrete(list(game.action_counts))


def _get_agent_actions(game: Game, space: object, actions: Any, shape: tuple[int, ...]) -> Array:
    if isinstance(space, JointActionSpace):
        return space.decode_actions(actions, shape)
    return game.check_actions(actions, shape)


class TeamEnv(gymnasium.Env[Array, Array]):
    """Observations are the flat state, (N d,). Actions are MultiDiscrete, or Discrete if `joint_actions`."""

    metadata = {"render_modes": RENDER_MODES, "render_fps": RENDER_FPS}  # noqa: RUF012 (Gymnasium's convention)

    def __init__(
        self, game: Game | str, render_mode: str | None = None, joint_actions: bool = False, **params: Any
    ) -> None:
        self.game = resolve_game(game, **params)
        self._episode = Episode(self.game, render_mode)
        self.render_mode = render_mode
        self.observation_space = make_unit_box(self.game.n_agents * self.game.state_dim)
        self.action_space = _make_action_space(self.game, joint_actions)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        """Start an episode. `options["state"]`, of shape (N, d), sets the initial state."""
        start_states = get_start_states(self.game, options, ())
        super().reset(seed=None if seed is None else validate_integer("seed", seed, 0))
        self._episode.reset(start_states, self.np_random)
        return self._episode.state.flatten(), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        self._episode.require_running()
        a = _get_agent_actions(self.game, self.action_space, action, ())[None].copy()  # kept for rendering
        reward, terminated, truncated = self._episode.step(a, self.np_random, self.game.max_cycles)
        return self._episode.state.flatten(), reward, terminated, truncated, {}

    def render(self) -> Any:
        return self._episode.render()

    def close(self) -> None:
        self._episode.close()


class TeamVectorEnv(VectorEnv[Array, Array, Array]):
    """`num_envs` sub-environments like `TeamEnv`, stepped in one batched call with one random generator."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": RENDER_FPS}  # noqa: RUF012

    def __init__(
        self,
        game: Game | str,
        num_envs: int = 1,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
        max_episode_steps: int | None = None,
        joint_actions: bool = False,
        **params: Any,
    ) -> None:
        self.game = resolve_game(game, **params)
        self.num_envs = self.game.check_batch_size("num_envs", num_envs, self.game.state_dim)
        try:
            self.autoreset_mode = AutoresetMode(autoreset_mode)
        except ValueError:
            raise make_unknown_error(
                "autoreset_mode", autoreset_mode, [mode.value for mode in AutoresetMode]
            ) from None
        self.metadata = {**self.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = check_render_mode(render_mode, self.metadata["render_modes"])
        self._max_steps = self.game.max_cycles
        if max_episode_steps is not None:  # as with Gymnasium's TimeLimit, the lower limit applies
            self._max_steps = min(
                self._max_steps, validate_integer("max_episode_steps", max_episode_steps, 1)
            )
        self.single_observation_space = make_unit_box(self.game.n_agents * self.game.state_dim)
        self.single_action_space = _make_action_space(self.game, joint_actions)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._states = np.zeros((self.num_envs, self.game.n_agents, self.game.state_dim), dtype=np.float32)
        self._step_counts = np.zeros(self.num_envs, dtype=np.int64)
        self._ended = np.zeros(self.num_envs, dtype=bool)
        self._has_started = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Array, dict[str, Any]]:
        """Options: `state`, of shape (num_envs, N, d), and `reset_mask`, to reset only some envs."""
        start_states = get_start_states(self.game, options, (self.num_envs,))
        mask = np.asarray((options or {}).get("reset_mask", np.ones(self.num_envs, dtype=bool)))
        if mask.shape != (self.num_envs,) or mask.dtype != bool:
            raise InputError(f"reset_mask must be a boolean array of shape ({self.num_envs},).")
        if not (self._has_started or mask.all()):
            raise InputError("The first reset() must reset every env. Omit reset_mask.")
        super().reset(seed=None if seed is None else validate_integer("seed", seed, 0))
        self._reset_envs(mask, start_states)
        self._has_started = True
        return self._get_observations(), {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        self._require_started()
        reset_mask = self._ended  # in next-step mode, this step resets these envs
        needs_reset = np.count_nonzero(reset_mask)
        if needs_reset and self.autoreset_mode is AutoresetMode.DISABLED:
            raise InputError("Some episodes have ended. Call reset(options={'reset_mask': ...}) first.")
        a = _get_agent_actions(self.game, self.single_action_space, actions, (self.num_envs,))
        states, rewards, terminated = self.game.step(self._states, a, self.np_random)
        self._states = states.astype(np.float32)
        self._step_counts += 1
        if needs_reset:
            self._reset_envs(reset_mask)
            rewards, terminated = np.where(reset_mask, 0.0, rewards), terminated & ~reset_mask
        truncated = (self._step_counts >= self._max_steps) & ~terminated
        self._ended = terminated | truncated
        info = {}
        if self.autoreset_mode is AutoresetMode.SAME_STEP and np.count_nonzero(self._ended):
            info = self._get_final_info()
            self._reset_envs(self._ended)
        return self._get_observations(), rewards, terminated, truncated, info

    def render(self) -> tuple[Any, ...]:
        from mafqi.envs.render import render_frame

        self._require_started()
        if self.render_mode is None:
            raise InputError("render_mode is None. Create the env with render_mode='rgb_array'.")
        return tuple(render_frame(self.game, s) for s in self._states)

    def _require_started(self) -> None:
        if not self._has_started:
            raise InputError("The episodes have not started. Call reset() first.")

    def _reset_envs(self, mask: Array, states: Array | None = None) -> None:
        n = int(np.count_nonzero(mask))
        self._states[mask] = self.game.start_states(n, self.np_random) if states is None else states[mask]
        self._step_counts[mask] = 0
        self._ended = self._ended & ~mask

    def _get_final_info(self) -> dict[str, Any]:
        """Return the last observations of the episodes that just ended, in the format of `SyncVectorEnv`."""
        ended, final = self._ended, np.full(self.num_envs, None, dtype=object)
        final[ended] = np.fromiter(self._get_observations()[ended], dtype=object)
        return {"final_obs": final, "_final_obs": ended.copy(), "final_info": {}, "_final_info": ended.copy()}

    def _get_observations(self) -> Array:
        return self._states.reshape(self.num_envs, -1).copy()
