"""One greedy episode, rendered by the env itself."""

import contextlib

import numpy as np
import torch

from mafqi.agents.adapters.spaces import format_one_line
from mafqi.agents.adapters.vector_env import VectorEnv
from mafqi.agents.data.batch import Inputs
from mafqi.agents.networks.agents import Agents
from mafqi.agents.targets import compute_masked_argmax
from mafqi.config.env_source import EnvSource
from mafqi.envs.errors import InputError
from mafqi.envs.game import Array

MAX_STEPS = 300  # every frame is held in memory


@torch.no_grad()
def render_episode(source: EnvSource, agents: Agents, seed: int, episode_limit: int) -> list[Array]:
    """The frames after the reset and after each step."""
    device = next(agents.parameters()).device
    with contextlib.closing(source.make_vector_env(1, device=device, render=True)) as env:
        step, hidden_state = env.reset(seed), None
        frames = [_render_frame(env)]
        while len(frames) <= min(MAX_STEPS, episode_limit) and not (step.terminated | step.truncated):
            inputs = Inputs(*(tensor[:, None] for tensor in step[:4]))._replace(hidden_state=hidden_state)
            utilities, hidden_state = agents.unroll(inputs)
            step = env.step(compute_masked_argmax(utilities[:, 0], step.action_mask))
            frames.append(_render_frame(env))
    return frames


def _render_frame(env: VectorEnv) -> Array:
    try:
        frame = env.render()
    except NotImplementedError:
        frame = None
    except Exception as error:
        raise InputError(
            f"--gif: the env's render() failed ({type(error).__name__}: {format_one_line(error):.120}). "
            "If it needs OpenGL and a display, as lbforaging, rware and VMAS do, run under xvfb-run."
        ) from error
    if not (isinstance(frame, np.ndarray) and frame.ndim in (2, 3)):
        raise InputError(
            '--gif needs a factory that takes render_mode="rgb_array", and an env whose render() then '
            "returns an image array."
        )
    return frame.astype(np.uint8)  # a copy, since the env may reuse its array
