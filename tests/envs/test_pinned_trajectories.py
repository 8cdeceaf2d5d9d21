"""A released id never changes its dynamics: make a new version. Run this file to pin a new id."""

import json
from pathlib import Path

import numpy as np
import pytest

from mafqi.envs import GAMES, LADDER, GameEnv

PINNED_PATH = Path(__file__).with_name("pinned_trajectories.json")


def record_trajectory(game_id, seed):
    """Return the rewards of up to six steps, followed by the last state."""
    params = {"n_agents": 4, "instance": 9, "gamma": 0.8} if seed == 2 and game_id in LADDER else {}
    if params and game_id != "unstable-v0":
        params["state_dim"] = 3
    env, rewards = GameEnv(game_id, max_cycles=6, **params), []
    env.reset(seed=seed)
    while env.agents:
        t = len(rewards)
        actions = {agent: (7 * t + seed * (i + 1)) % env.game.n_actions for i, agent in enumerate(env.agents)}
        rewards.append(env.step(actions)[1]["agent_0"])
    return [round(float(x), 5) for x in (*rewards, *env.state())]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("game_id", GAMES)
def test_trajectory_is_unchanged(game_id, seed):
    # Float32 rounding differs between CPUs by about 1e-6 a step; a change of dynamics is far larger.
    np.testing.assert_allclose(
        record_trajectory(game_id, seed), json.loads(PINNED_PATH.read_text())[game_id][seed], atol=5e-4
    )


if __name__ == "__main__":
    pins = {game_id: [record_trajectory(game_id, seed) for seed in range(3)] for game_id in GAMES}
    pins |= json.loads(PINNED_PATH.read_text()) if PINNED_PATH.exists() else {}
    PINNED_PATH.write_text(
        "{\n" + ",\n".join(f'"{key}": {json.dumps(pin)}' for key, pin in pins.items()) + "\n}\n"
    )
