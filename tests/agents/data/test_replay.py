"""The replay buffer against a model made of Python lists."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from learner_tools import make_generator, make_spec

from mafqi import InputError
from mafqi.agents.data.replay import ReplayBuffer, Rows, get_row_layout

LAYOUT = get_row_layout(make_spec([Box(0, 1, (1,))]), with_state=False)


def make_buffer(capacity, num_envs=1):
    return ReplayBuffer(LAYOUT, capacity, num_envs, 0.5, torch.device("cpu"))


def make_rows(ids, episode_step):
    """Each row's observation, action and reward are its id. A row whose id is a multiple of 7 terminates."""
    ids = torch.as_tensor(ids)
    masks = torch.ones(*ids.shape, 1, 3, dtype=torch.bool), torch.ones(*ids.shape, 1, dtype=torch.bool)
    state, steps = torch.empty(*ids.shape, 0), torch.as_tensor(episode_step)
    return Rows(ids[..., None, None], *masks, state, ids[..., None], ids, ids % 7 == 0, steps)


def add_random_rollout(buffer, model, rng):
    """`model` has a list of (id, episode step) for each env. An env's ids are consecutive."""
    row_mask = rng.random((len(model), 4)) < [[0.3], [0.6], [0.9]]
    row_mask[:, :2] = True
    ids, steps = np.full((2, *row_mask.shape), -1)
    for env_index, time in np.argwhere(row_mask):
        rows = model[env_index]
        last_step = rows[-1][1] if rows else -1
        rows.append(
            (1000 * env_index + len(rows), 0 if last_step > 0 and rng.random() < 0.3 else last_step + 1)
        )
        ids[env_index, time], steps[env_index, time] = rows[-1]
    buffer.add(make_rows(ids, steps), torch.tensor(row_mask))


def get_transition_ids(model, capacity):
    """The id of each stored row whose successor is stored, and in the same episode."""
    return {row_id - 1 for rows in model for row_id, step in rows[-(capacity // len(model)) :][1:] if step}


def get_ids(inputs):
    return inputs.observations[..., 0, 0].long()


@pytest.mark.parametrize("capacity", [37, 64, 1000])
def test_samples_are_the_models_transitions(capacity):
    rng, generator = np.random.default_rng(capacity), make_generator()
    buffer, model = make_buffer(capacity, 3), [[], [], []]
    for _ in range(30):
        add_random_rollout(buffer, model, rng)
        expected = get_transition_ids(model, capacity)
        batch = buffer.sample(len(expected), 3, generator)
        ids, next_ids, valid_mask = get_ids(batch.inputs), get_ids(batch.next_inputs), batch.valid_mask
        assert sorted(ids[:, 0].tolist()) == sorted(expected)  # each one once
        assert valid_mask[:, 0].all() and set(ids[valid_mask].tolist()) == expected
        for values in (next_ids, batch.reward, batch.actions[..., 0]):
            assert (values == ids + 1)[valid_mask].all()
        assert (batch.discount == 0.5 * (next_ids % 7 > 0))[valid_mask].all()
        # A sequence is valid for as long as its episode is stored.
        prefixes = [
            [all(i + k in expected for k in range(n + 1)) for n in range(3)] for i in ids[:, 0].tolist()
        ]
        assert valid_mask.cummin(1).values.tolist() == prefixes


@pytest.mark.parametrize("batch_size", [1, 500])
def test_shapes_do_not_depend_on_the_contents(batch_size):
    buffer = make_buffer(100)
    buffer.add(make_rows([[1, 2]], [[0, 1]]), torch.ones(1, 2, dtype=torch.bool))
    batch = buffer.sample(batch_size, 4, make_generator(), early_share=0.5)
    assert batch.inputs.observations.shape == batch.next_inputs.observations.shape == (batch_size, 4, 1, 1)
    assert batch.valid_mask.tolist() == [[True, False, False, False]] * batch_size


def test_a_restored_buffer_continues_identically():
    buffers = [make_buffer(30, 3), make_buffer(30, 3)]
    models, rng = [[[], [], []], None], np.random.default_rng(0)
    for _ in range(6):
        add_random_rollout(buffers[0], models[0], rng)
    buffers[1].load_state_dict(buffers[0].state_dict())
    models[1] = [list(rows) for rows in models[0]]
    for buffer, model in zip(buffers, models, strict=True):
        add_random_rollout(buffer, model, np.random.default_rng(1))
    first, second = (buffer.sample(20, 2, make_generator()) for buffer in buffers)
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.parametrize(("early_share", "expected"), [(0, 0.1), (0.5, 0.55)])
def test_the_sample_is_uniform_but_for_its_early_share(early_share, expected):
    buffer, steps = make_buffer(51_000), torch.arange(51_000)[None] % 51
    buffer.add(make_rows(steps, steps), steps >= 0)
    batch = buffer.sample(20_000, 1, make_generator(), early_share, early_steps=5)
    assert (get_ids(batch.inputs) < 5).float().mean() == pytest.approx(expected, abs=0.015)


def test_a_buffer_larger_than_the_memory_is_rejected():
    with pytest.raises(InputError, match="--buffer-size"):
        make_buffer(10**14)
