"""Render frames of any game without a display, and show them in a window."""

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw, ImageFont

from mafqi.envs.errors import InputError
from mafqi.envs.finite import FiniteGame
from mafqi.envs.game import Array, Game

MAX_PANELS = 4
_PANEL_SIZE, _MARGIN, _HEADER_HEIGHT = 208, 8, 24  # pixels
_RESOLUTION = 24  # samples of V* along an axis; the image interpolates between them
_TEXT_COLOUR, HIGHLIGHT_COLOUR = "#222222", "#e8432e"
_FONT = ImageFont.load_default(13)


def make_state_grid(state: Array, agent: int, resolution: int) -> Array:
    """Return copies of `state` in which `agent` is at each cell centre of a grid on its first two axes.

    The first axis varies fastest, so values reshape to an image indexed [x1, x0].
    """
    centres = (np.arange(resolution) + 0.5) / resolution
    grid = np.stack(np.meshgrid(*[centres] * min(state.shape[1], 2)), axis=-1)
    points = grid.reshape(-1, grid.shape[-1])
    states = np.repeat(state[None], len(points), axis=0)
    states[:, agent, :2] = points
    return states


def list_cells(game: FiniteGame) -> tuple[Array, Array]:
    """Return every (state, joint action) pair. Values reshape to (state, agent 0's action, the rest)."""
    joint = np.indices(game.action_counts).reshape(game.n_agents, -1).T
    return game.states.repeat(len(joint), axis=0), np.tile(joint, (len(game.states), 1))


def get_cell_position(game: FiniteGame, action: Array) -> tuple[int, int]:
    """Return the column and row of the joint `action` in a table ordered as by `all_cells`."""
    return int(np.ravel_multi_index(tuple(action[1:]), game.action_counts[1:])), int(action[0])


def render_frame(
    game: Game, state: Array, previous_state: Array | None = None, action: Array | None = None
) -> Array:
    """Return an RGB frame of `state`, (N, d), reached by the joint `action` from `previous_state`."""
    if isinstance(game, FiniteGame):
        panels = _draw_table_panels(game, state, previous_state, action)
    else:
        agent_indices = range(min(game.n_agents, MAX_PANELS))
        titles = [
            f"agent_{i}" + ("" if action is None else f": {game.action_name(action[i])}")
            for i in agent_indices
        ]
        panels = [(titles[i], _draw_value_panel(game, i, state, previous_state)) for i in agent_indices]
    frame = Image.new(
        "RGB",
        (len(panels) * (_PANEL_SIZE + _MARGIN) + _MARGIN, _HEADER_HEIGHT + _PANEL_SIZE + _MARGIN),
        "white",
    )
    for i, (title, panel) in enumerate(panels):
        left = _MARGIN + i * (_PANEL_SIZE + _MARGIN)
        frame.paste(panel, (left, _HEADER_HEIGHT))
        ImageDraw.Draw(frame).text((left, 4), title, fill=_TEXT_COLOUR, font=_FONT)
    return np.array(frame)


def _normalize_range(values: Array) -> Array:
    scaled: Array = (values - values.min()) / (np.ptp(values) or 1)
    return scaled


def _apply_colormap(levels: Array) -> Image.Image:
    return Image.fromarray(colormaps["viridis"](levels, bytes=True)[..., :3])


def _draw_value_panel(game: Game, agent: int, state: Array, previous_state: Array | None) -> Image.Image:
    """Draw V* against the state of `agent`, with the others fixed: a heat map, or a curve if d = 1."""
    levels = _normalize_range(game.v_star(make_state_grid(state, agent, _RESOLUTION))).reshape(
        -1, _RESOLUTION
    )
    panel = _apply_colormap(levels[::-1]).resize((_PANEL_SIZE, _PANEL_SIZE), Image.Resampling.BICUBIC)
    canvas = ImageDraw.Draw(panel)
    centres = (np.arange(_RESOLUTION) + 0.5) / _RESOLUTION

    def get_pixel(x: Array) -> tuple[float, float]:
        height = x[1] if len(x) > 1 else 0.1 + 0.8 * np.interp(x[0], centres, levels[0])
        return float(x[0] * _PANEL_SIZE), float((1 - height) * _PANEL_SIZE)

    if game.state_dim == 1:
        canvas.polygon(
            [(0, 0), *map(get_pixel, np.r_[0, centres, 1][:, None]), (_PANEL_SIZE, 0)], fill="#eeeeee"
        )
    for other in state:
        canvas.circle(get_pixel(other), 3, fill="white", outline=_TEXT_COLOUR)
    if previous_state is not None:
        canvas.line(
            [get_pixel(previous_state[agent]), get_pixel(state[agent])], fill=HIGHLIGHT_COLOUR, width=3
        )
    canvas.circle(get_pixel(state[agent]), 7, fill=HIGHLIGHT_COLOUR, outline="white", width=2)
    return panel


def _draw_table_panels(
    game: FiniteGame, state: Array, previous_state: Array | None, action: Array | None
) -> list[tuple[str, Image.Image]]:
    """Draw Q* in each state, with the last joint action outlined."""
    tables = game.q_star(*list_cells(game)).reshape(len(game.states), game.action_counts[0], -1)
    height, width = _PANEL_SIZE / tables.shape[1], _PANEL_SIZE / tables.shape[2]
    panels = []
    for name, s, table, levels in zip(
        game.state_names, game.states, tables, _normalize_range(tables), strict=True
    ):
        panel = _apply_colormap(levels).resize((_PANEL_SIZE, _PANEL_SIZE), Image.Resampling.NEAREST)
        canvas = ImageDraw.Draw(panel)
        if width > 30 and height > 15:  # large enough for a label
            for (row, column), value in np.ndenumerate(table):
                centre = ((column + 0.5) * width, (row + 0.5) * height)
                text_colour = _TEXT_COLOUR if levels[row, column] > 0.5 else "white"
                canvas.text(centre, f"{value:.3g}", fill=text_colour, font=_FONT, anchor="mm")
        if previous_state is not None and action is not None and np.array_equal(s, previous_state):
            column, row = get_cell_position(game, action)
            box = (column * width, row * height, (column + 1) * width, (row + 1) * height)
            canvas.rectangle(box, outline=HIGHLIGHT_COLOUR, width=5)
        panels.append((f"Q*: {name}" + (" (current)" if np.array_equal(s, state) else ""), panel))
    return panels


class Window:
    """Shows frames at a fixed frame rate."""

    def __init__(self, fps: int) -> None:
        import pygame

        self._fps = fps
        self._clock = pygame.time.Clock()

    def show_frame(self, frame: Array) -> None:
        import pygame

        try:
            pygame.display.init()
        except pygame.error as error:
            raise InputError(f"Cannot open a window ({error}). Use render_mode='rgb_array'.") from None
        image = pygame.surfarray.make_surface(frame.swapaxes(0, 1))
        screen = pygame.display.get_surface()
        if screen is None or screen.get_size() != image.get_size():
            screen = pygame.display.set_mode(image.get_size())
            pygame.display.set_caption("mafqi")
        screen.blit(image, (0, 0))
        pygame.event.pump()
        pygame.display.flip()
        self._clock.tick(self._fps)

    def close(self) -> None:
        import pygame

        pygame.display.quit()
