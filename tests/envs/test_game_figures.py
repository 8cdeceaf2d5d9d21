"""The contents of rendered frames, GIFs and comparison figures."""

import io
import subprocess
import sys

import numpy as np
import pytest
from matplotlib.colors import to_rgba
from PIL import Image

from mafqi.envs import GameEnv, make_game
from mafqi.envs.errors import InputError
from mafqi.envs.render import render_frame
from mafqi.figures import comparison, save_gif

RED = (232, 67, 46)


def test_a_frame_marks_the_agent_on_a_map_of_v_star():
    game = make_game("independent-v0", n_agents=2)
    state = np.array([[0.25, 0.75], [0.5, 0.5]])
    panel = render_frame(game, state)[24:232, 8:216].astype(int)
    assert np.argwhere((panel == RED).all(axis=2)).mean(axis=0) == pytest.approx((52, 52), abs=1.5)
    corners = np.array([[[x0, x1], [0.5, 0.5]] for x0 in (0.02, 0.98) for x1 in (0.02, 0.98)])
    green_levels = [
        panel[row, column, 1] for column in (4, 203) for row in (203, 4)
    ]  # viridis: rises with value
    assert np.array_equal(np.argsort(green_levels), np.argsort(game.v_star(corners)))


def test_the_window_shows_the_frame(monkeypatch):
    import pygame

    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    window_env, array_env = GameEnv("decomp-v0", "human"), GameEnv("decomp-v0", "rgb_array")
    window_env.reset(seed=0), array_env.reset(seed=0)
    assert np.array_equal(
        pygame.surfarray.array3d(pygame.display.get_surface()).swapaxes(0, 1), array_env.render()
    )
    window_env.close()
    assert not pygame.display.get_init()


def test_a_gif_keeps_every_frame(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    env = GameEnv("two-step-v0", "rgb_array")
    env.reset()
    frames = [env.render()]
    while env.agents:
        env.step(dict.fromkeys(env.agents, 1))
        frames.append(env.render())
    save_gif(frames, "~/episode.gif")
    with Image.open(tmp_path / "episode.gif") as gif:
        assert (gif.n_frames, gif.size) == (3, frames[0].shape[1::-1])
    with pytest.raises(InputError, match="at least one frame"):
        save_gif([], tmp_path / "empty.gif")


@pytest.mark.parametrize(
    ("game_id", "params", "columns"),
    [
        ("nonmonotonic-v0", {}, 2),
        ("decomp-v0", {"n_agents": 9, "state_dim": 5, "observe": "global"}, 3),
        ("unstable-v0", {}, 3),
        ("two-step-v0", {}, 3),
        ("matrix-v0", {"payoff": np.arange(24).reshape(2, 3, 4)}, 1),
    ],
)
def test_comparison_draws_without_a_q_function(game_id, params, columns):
    game = make_game(game_id, **params)
    figure = comparison(game, lambda observations: np.ones(observations.shape[:2], dtype=int))
    figure.savefig(io.BytesIO(), format="raw")
    assert len(figure.axes) == 2 * columns + (game_id != "unstable-v0")  # line plots have no colour bar


def test_comparison_shows_the_learned_values_and_marks_wrong_moves():
    game = make_game("independent-v0", n_agents=2)

    def policy(observations):
        return (game.optimal_actions(observations) + np.array([0, 1])) % 5  # agent 1 is always wrong

    optimal, _, right, wrong, _ = comparison(game, policy, lambda s, a: game.v_star(s) + 2).axes
    np.testing.assert_allclose(right.images[0].get_array(), optimal.images[0].get_array() + 2)
    assert (right.collections[0].get_facecolor() == to_rgba("white")).all()
    np.testing.assert_allclose(wrong.collections[0].get_facecolor()[:, :3] * 255, [RED] * 49)


@pytest.mark.parametrize("game_id", ["independent-v0", "two-step-v0"])
def test_all_panels_and_the_colour_bar_share_one_scale(game_id):
    game = make_game(game_id)
    *panels, colorbar = comparison(game, game.optimal_actions, lambda s, a: game.q_star(s, a) - 10).axes
    images = [panel.images[0] for panel in panels]
    values = np.array([image.get_array() for image in images])
    assert {image.get_clim() for image in images} == {colorbar.get_ylim()} == {(values.min(), values.max())}
    np.testing.assert_allclose(values[3:], values[:3] - 10)


@pytest.mark.parametrize("game_id", ["independent-v0", "matrix-v0"])
def test_comparison_draws_a_diverged_q_function(game_id):
    figure = comparison(game_id, make_game(game_id).optimal_actions, lambda s, a: np.full(len(s), np.nan))
    figure.savefig(io.BytesIO(), format="raw")
    assert np.isfinite(figure.axes[-1].get_ylim()).all()


def test_figures_and_theory_are_attributes_of_the_package():
    code = "import mafqi; print(mafqi.figures.comparison.__name__, mafqi.theory.bellman.__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "comparison bellman\n"
