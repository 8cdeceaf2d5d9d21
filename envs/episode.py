"""The state of one running episode, shared by the PettingZoo env and the Gymnasium env."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.spaces import Box
from numpy.random import Generator

from mafqi.envs.errors import InputError, make_unknown_error
from mafqi.envs.game import Array, Game

if TYPE_CHECKING:
    from mafqi.envs.render import Window

RENDER_MODES = ["human", "rgb_array"]
RENDER_FPS = 8


def make_unit_box(size: int) -> Box:
    return Box(0.0, 1.0, (size,), np.float32)


def check_render_mode(mode: str | None, modes: list[str]) -> str | None:
    if mode is not None and mode not in modes:
        raise make_unknown_error("render_mode", mode, modes)
    return mode


def get_start_states(game: Game, options: Mapping[str, Any] | None, batch: tuple[int, ...]) -> Array | None:
    """Return a copy of `options["state"]` as (n, N, d), or None. Other options are ignored."""
    if not options or options.get("state") is None:
        return None
    s = game.check_states(options["state"], batch).reshape(-1, game.n_agents, game.state_dim)
    if game.terminal(s).any():
        raise InputError("An episode cannot start in a terminal state.")
    return s.copy()


class Episode:
    """Steps a game with batches of size one."""

    def __init__(self, game: Game, render_mode: str | None) -> None:
        self.game = game
        self.render_mode = check_render_mode(render_mode, RENDER_MODES)
        self.step_count = 0
        self._state: Array | None = None
        self._last_state_action: tuple[Array, Array] | None = None
        self._is_running = False
        self._window: Window | None = None

    @property
    def state(self) -> Array:
        if self._state is None:
            raise InputError("The episode has not started. Call reset() first.")
        return self._state

    def require_running(self) -> None:
        if not self._is_running:
            status = "has not started" if self._state is None else "has ended"
            raise InputError(f"The episode {status}. Call reset() before step().")

    def reset(self, start_state: Array | None, rng: Generator) -> None:
        s = self.game.start_states(1, rng) if start_state is None else start_state
        self._state, self._last_state_action = s.astype(np.float32, copy=False), None
        self.step_count, self._is_running = 0, True
        if self.render_mode == "human":
            self.render()

    def step(self, a: Array, rng: Generator, max_cycles: int) -> tuple[float, bool, bool]:
        """Apply the validated joint action `a`, and return (reward, terminated, truncated)."""
        s = self.state
        next_s, reward, terminal = self.game.step(s, a, rng)
        self._state, self._last_state_action = next_s.astype(np.float32, copy=False), (s, a)
        self.step_count += 1
        terminated = bool(terminal.item())
        truncated = not terminated and self.step_count >= max_cycles
        self._is_running = not (terminated or truncated)
        if self.render_mode == "human":
            self.render()
        return float(reward.item()), terminated, truncated

    def render(self) -> Array | None:
        if self.render_mode is None:
            raise InputError("render_mode is None. Create the env with render_mode='rgb_array' or 'human'.")
        from mafqi.envs.render import Window, render_frame

        previous_state, action = [x[0] for x in self._last_state_action or ()] or (None, None)
        frame = render_frame(self.game, self.state[0], previous_state, action)
        if self.render_mode == "rgb_array":
            return frame
        self._window = self._window or Window(RENDER_FPS)
        self._window.show_frame(frame)
        return None

    def close(self) -> None:
        if self._window is not None:
            self._window.close()
            self._window = None
