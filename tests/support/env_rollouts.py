"""Rollouts of vector envs, without a learner."""

import contextlib

import numpy as np
import torch

from mafqi.config.env_source import open_env_source


def record_episode(env, action=0, team=None, others=None, **env_args):
    """The fields of one episode's steps as arrays, without the reset, and the info of its last step."""
    source = open_env_source(env, env_args, team=team, others=others)
    with contextlib.closing(source.make_vector_env(1, with_state=True)) as vector_env:
        vector_env.reset(0)
        steps = []
        while not steps or not (steps[-1].terminated | steps[-1].truncated):
            assert len(steps) < 100
            steps.append(vector_env.step(torch.full((1, source.spec.n_agents), action)))
    rows = {name: np.concatenate([getattr(s, name).numpy() for s in steps]) for name in steps[0]._fields[:-1]}
    return rows | {"info": {key: value.item() for key, value in steps[-1].info.items()}}


def get_ending(rows):
    return len(rows["reward"]), "terminated" if rows["terminated"][-1] else "truncated"


def iterate_random_steps(vector_env, step_count, seed=0):
    """Yields each TimeStep of random play with the mask of the envs that were reset, or None after a step."""
    generator = torch.Generator().manual_seed(0)
    step = vector_env.reset(seed)
    yield step, torch.ones(vector_env.num_envs, dtype=torch.bool)
    for _ in range(step_count):
        scores = torch.rand(step.action_mask.shape, generator=generator) + step.action_mask
        step = vector_env.step(scores.argmax(-1))
        yield step, None
        if (done := step.terminated | step.truncated).any():
            step = vector_env.reset_envs(done)
            yield step, done


def record_random_play(source, num_envs=3, step_count=12, seed=0, **options):
    """Every tensor of a random rollout, as nested lists."""
    with contextlib.closing(source.make_vector_env(num_envs, with_state=True, **options)) as vector_env:
        return [convert_to_lists(step) for step, _ in iterate_random_steps(vector_env, step_count, seed)]


def convert_to_lists(step):
    info = {key: values.nan_to_num(-1).tolist() for key, values in step.info.items()}
    return [tensor.tolist() for tensor in step[:-1]], info
