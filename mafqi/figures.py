"""Learning curves, and a learned policy and Q-function beside the optimal ones. None needs a display."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import EngFormatter, MaxNLocator
from PIL import Image

from mafqi.envs.checks import validate_real
from mafqi.envs.continuous import MovingGame
from mafqi.envs.episode import RENDER_FPS
from mafqi.envs.errors import InputError
from mafqi.envs.finite import FiniteGame
from mafqi.envs.game import Array, Game
from mafqi.envs.registry import resolve_game
from mafqi.envs.render import HIGHLIGHT_COLOUR, get_cell_position, list_cells, make_state_grid
from mafqi.envs.scoring import PolicyFunction, QFunction

MAX_PLOTTED_AGENTS = 3
_MAP_RESOLUTION, _LINE_RESOLUTION = 21, 100  # points per axis
_ARROW_STRIDE = 3
_Q_BATCH_SIZE = 4096
_COLORMAP = "viridis"
_CURVE_LABELS = {
    "return_mean": "return",
    "normalized_regret": "normalized regret",
    "success_rate": "success rate",
    "td_error": "held-out TD error",
}


def comparison(game: Game | str, policy: PolicyFunction, q: QFunction | None = None) -> Figure:
    """Plot the learned values and policy beside the optimal ones. The arguments are as in `score`.

    A finite game is drawn as tables. Otherwise each column varies one agent's first two coordinates and fixes
    all others. All panels share one colour scale. `policy` is called once, and `q` defaults to Q*.
    """
    game = resolve_game(game)
    q, label = (q, "learned Q") if q else (game.q_star, "Q* of the policy")
    if isinstance(game, FiniteGame):
        return _compare_tables(game, policy, q, label)
    agent_count = min(game.n_agents, MAX_PLOTTED_AGENTS)
    base_state = game.sample_states(1, np.random.default_rng(0))[0]
    resolution = _LINE_RESOLUTION if game.state_dim == 1 else _MAP_RESOLUTION
    s = np.concatenate([make_state_grid(base_state, agent, resolution) for agent in range(agent_count)])
    policy_actions = game.check_actions(policy(game.observations(s)), (len(s),))
    values = np.reshape([game.v_star(s), q(s, policy_actions)], (2, agent_count, -1))
    actions = np.reshape([game.optimal_actions(s), policy_actions], (2, agent_count, -1, game.n_agents))

    figure, axes = _make_figure(agent_count)
    if game.state_dim == 1:
        for i in range(agent_count):
            _draw_lines(axes[:, i], i, values[:, i], actions[:, i, :, i], label)
        return figure
    norm = _add_colorbar(figure, axes, values)
    for (row, i), ax in np.ndenumerate(axes):
        _draw_map(ax, label if row else f"agent_{i}: V*", values[row, i], norm)
        _draw_actions(ax, game, actions[row, i, :, i], actions[0, i, :, i])
    figure.supxlabel("Horizontal: x0. Vertical: x1. Red: a suboptimal action.", fontsize=9)
    return figure


def plot_learning_curve(history: list[dict[str, float]], title: str, best_step: int | None = None) -> Figure:
    """Plot the rows of progress.csv: the return with its 95% interval, and in a game also the regret."""
    if not history:
        raise InputError("The run has no evaluation yet. Resume it first.")
    columns = {name: np.array([row[name] for row in history]) for name in history[-1]}
    names, steps = [name for name in _CURVE_LABELS if name in columns], columns["step"]
    figure = Figure(figsize=(1.5 + 4 * len(names), 3.4), dpi=90, layout="constrained")
    figure.suptitle(title, fontsize=11, parse_math=False)
    for ax, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        values, is_best = columns[name], steps == best_step
        ax.plot(steps, values, marker=".", label="greedy policy")
        if is_best.any():
            ax.plot(
                steps[is_best], values[is_best], "o", color=HIGHLIGHT_COLOUR, fillstyle="none", label="best"
            )
        ax.set(xlabel="steps", ylabel=_CURVE_LABELS[name])
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
        if name == "return_mean":
            ax.fill_between(
                steps, values - columns["return_ci95"], values + columns["return_ci95"], alpha=0.2
            )
            for policy, style in (("optimal", "--"), ("random", ":")):
                if f"{policy}_return" in columns:
                    ax.plot(steps, columns[f"{policy}_return"], style, marker="_", color="0.4", label=policy)
            ax.legend(fontsize=8)
        elif (values > 0).all() and name != "success_rate":
            ax.set_yscale("log")
    return figure


def save_gif(frames: Iterable[Array], path: str | Path, fps: float = RENDER_FPS) -> None:
    """Write RGB `frames` to `path` as a looping GIF."""
    duration = 1000 / validate_real("fps", fps, 0.01, 1000)
    images = [Image.fromarray(frame) for frame in frames]
    if not images:
        raise InputError("A GIF needs at least one frame.")
    target = Path(path).expanduser() if isinstance(path, str | Path) else path  # Pillow takes a file too
    images[0].save(target, "GIF", save_all=True, append_images=images[1:], duration=duration, loop=0)


def _make_figure(column_count: int) -> tuple[Figure, Array]:
    figure = Figure(figsize=(2.9 * column_count + 1.2, 6.0), dpi=90, layout="constrained")
    return figure, figure.subplots(2, column_count, squeeze=False)


def _add_colorbar(figure: Figure, axes: Array, values: Array) -> Normalize:
    """Add one colour bar that spans the finite `values`, and return its scale."""
    finite_values = values[np.isfinite(values)]  # a diverged Q-function has others
    norm = Normalize(finite_values.min(), finite_values.max())
    figure.colorbar(ScalarMappable(norm, _COLORMAP), ax=axes, label="value", aspect=40)
    return norm


def _draw_lines(axes: Array, agent: int, values: Array, actions: Array, label: str) -> None:
    x = (np.arange(_LINE_RESOLUTION) + 0.5) / _LINE_RESOLUTION
    for ax, (optimal, learned), name in zip(axes, (values, actions), ("value", "action"), strict=True):
        ax.plot(x, optimal, color="0.75", linewidth=5, label="optimal")
        ax.plot(x, learned, color=HIGHLIGHT_COLOUR, label=label if name == "value" else "policy")
        ax.set_title(f"agent_{agent}: {name} against x0", fontsize=10)
        if agent == 0:
            ax.legend(fontsize=8)
    axes[1].yaxis.set_major_locator(MaxNLocator(integer=True))


def _draw_map(ax: Axes, title: str, values: Array, norm: Normalize) -> None:
    image = values.reshape(_MAP_RESOLUTION, _MAP_RESOLUTION)
    ax.imshow(image, _COLORMAP, norm, origin="lower", extent=(0, 1, 0, 1), interpolation="bilinear")
    ax.set_title(f"{title}, {values.min():.3g} to {values.max():.3g}", fontsize=10)
    ax.set(xticks=(0, 1), yticks=(0, 1))


def _draw_actions(ax: Axes, game: Game, actions: Array, optimal_actions: Array) -> None:
    grid_indices = np.arange(len(actions)).reshape(_MAP_RESOLUTION, _MAP_RESOLUTION)
    indices = grid_indices[1::_ARROW_STRIDE, 1::_ARROW_STRIDE].ravel()
    y, x = (np.array(np.divmod(indices, _MAP_RESOLUTION)) + 0.5) / _MAP_RESOLUTION
    colours = np.where(actions[indices] == optimal_actions[indices], "white", HIGHLIGHT_COLOUR)
    if isinstance(game, MovingGame):  # staying, or a step along an axis that is not plotted, is a dot
        u, v = game.displacements[actions[indices], :2].T
        ax.quiver(x, y, u, v, color=colours, pivot="middle", scale=1.4, width=0.016, ec="black", lw=0.4)
    else:
        for i, action in enumerate(actions[indices]):
            ax.text(x[i], y[i], str(action), color=colours[i], fontsize=8, ha="center", va="center")


def _compare_tables(game: FiniteGame, policy: PolicyFunction, q: QFunction, label: str) -> Figure:
    state_count, (s, a) = len(game.states), list_cells(game)
    policy_actions = game.check_actions(policy(game.observations(game.states)), (state_count,))
    actions = (game.optimal_actions(game.states), policy_actions)
    batches = [slice(start, start + _Q_BATCH_SIZE) for start in range(0, len(s), _Q_BATCH_SIZE)]
    values = [game.q_star(s, a), np.concatenate([q(s[batch], a[batch]) for batch in batches])]
    tables = np.reshape(values, (2, state_count, game.action_counts[0], -1))

    figure, axes = _make_figure(state_count)
    norm = _add_colorbar(figure, axes, tables)
    for (row, state), ax in np.ndenumerate(axes):
        ax.set_title(f"{label if row else 'Q*'}: {game.state_names[state]}", fontsize=10)
        _draw_table(ax, tables[row, state], get_cell_position(game, actions[row][state]), norm)
    figure.supxlabel("Rows: agent_0. Outlined: the chosen action.", fontsize=9)
    return figure


def _draw_table(ax: Axes, table: Array, chosen_cell: tuple[int, int], norm: Normalize) -> None:
    ax.imshow(table, _COLORMAP, norm, aspect="auto")
    ax.locator_params(integer=True)
    corner = (chosen_cell[0] - 0.5, chosen_cell[1] - 0.5)
    ax.add_patch(Rectangle(corner, 1, 1, fill=False, color=HIGHLIGHT_COLOUR, linewidth=4))
    if max(table.shape) <= 6:  # the cells are large enough for labels
        for (row, column), value in np.ndenumerate(table):
            colour = "white" if norm(value) <= 0.5 else "black"
            ax.text(column, row, f"{value:.3g}", color=colour, ha="center", va="center", fontsize=9)
