"""Flattening, serialization and action indices, against Gymnasium and exhaustive enumeration."""

import json

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from mafqi import InputError
from mafqi.agents.adapters.actions import ActionCodec
from mafqi.agents.adapters.encoding import encode_steps
from mafqi.agents.adapters.team_spec import TeamSpec


def make_random_space(rng, is_discrete, depth=2):
    kind = rng.integers(0 if depth else 2, 5 if is_discrete else 6)
    if kind < 2:
        parts = [make_random_space(rng, is_discrete, depth - 1) for _ in range(rng.integers(1, 3))]
        return Tuple(parts) if kind else Dict(list(zip(["z", 1], parts, strict=False)))
    shape = [(1,), (2,), (2, 1)][rng.integers(3)]
    if kind == 2:
        return Discrete(int(rng.integers(1, 4)), start=int(rng.integers(-2, 3)))
    if kind == 3:
        return MultiDiscrete(rng.integers(1, 3, shape), start=rng.integers(-2, 3, shape))
    if kind == 4:
        return MultiBinary(shape[0] if len(shape) == 1 else shape)
    dtype = [np.uint8, np.int8, np.int64, np.float32, np.float64][rng.integers(5)]
    high = np.inf if dtype == np.float32 else 100
    return Box(rng.integers(0, 3, shape).astype(dtype), high, dtype=dtype)


def make_spec(observation_space, action_spaces=None):
    return TeamSpec.from_spaces(["a"], [observation_space], action_spaces or [Discrete(2)], observation_space)


@pytest.mark.parametrize("seed", range(40))
def test_flattening_equals_gymnasiums_and_the_spec_survives_json(seed):
    rng = np.random.default_rng(seed)
    space = make_random_space(rng, is_discrete=False)
    space.seed(seed)
    spec = make_spec(space, [make_random_space(rng, is_discrete=True)])
    loaded = TeamSpec.from_dict(json.loads(json.dumps(spec.to_dict(), allow_nan=False)))
    assert loaded == spec
    value = space.sample()
    expected = spaces.flatten(space, value).tolist()
    assert encode_steps(loaded, [{"a": value}], [None])[0][0, 0].tolist() == expected
    assert loaded.flatten_state(value).tolist() == expected


def test_missing_bounds_default_to_the_range_of_the_dtype():
    data = make_spec(Box(3, 5, (2,), np.uint8)).to_dict()
    del data["observation_spaces"][0]["low"], data["observation_spaces"][0]["high"]
    loaded = TeamSpec.from_dict(data)
    assert loaded.observation_spaces == [Box(0, 255, (2,), np.uint8)]
    assert loaded.has_same_agents(make_spec(MultiBinary(2)))
    assert not loaded.has_same_agents(make_spec(MultiBinary(3)))


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (Discrete(2), 2),
        (Discrete(2), -1),
        (Discrete(2), 0.5),
        (MultiDiscrete([2, 2]), [2, 1]),
        (MultiDiscrete([2, 2]), [1, -1]),
        (MultiDiscrete([2, 2]), [1]),
        (MultiBinary(2), [0, 2]),
        (Box(0, 255, (1,), np.uint8), np.array([0.5])),
        (Box(0, 255, (1,), np.uint8), np.array([300])),
    ],
    ids=str,
)
def test_a_value_that_would_be_corrupted_is_an_error_at_any_depth(space, value):
    for _ in range(3):
        with pytest.raises(InputError, match="observation of a does not match"):
            encode_steps(make_spec(space), [{"a": value}], [None])
        with pytest.raises(InputError, match=r"state\(\) does not match"):
            make_spec(space).flatten_state(value)
        space, value = Dict(x=Tuple([space, Discrete(3)])), {"x": (value, 0)}


def make_random_mask(rng, space):
    """A mask in the form that `space.sample` takes, with at least one allowed action."""
    if isinstance(space, Dict):
        return {key: make_random_mask(rng, part) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(make_random_mask(rng, part) for part in space)
    if isinstance(space, MultiBinary):
        return rng.integers(3, size=space.shape).astype(np.int8)

    def draw_flags(sizes):
        if np.ndim(sizes):
            return tuple(map(draw_flags, sizes))
        return (rng.integers(2, size=sizes) | (np.arange(sizes) == rng.integers(sizes))).astype(np.int8)

    return draw_flags(space.n if isinstance(space, Discrete) else space.nvec)


@pytest.mark.parametrize("seed", range(40))
def test_indices_enumerate_the_space_and_masks_allow_what_gymnasium_samples(seed):
    rng = np.random.default_rng(seed)
    space = make_random_space(rng, is_discrete=True)
    space.seed(seed)
    codec = ActionCodec(space)
    actions = [codec.decode(index) for index in range(codec.count)]
    assert all(map(space.contains, actions))
    assert [*map(codec.encode, actions)] == list(range(codec.count))
    mask = make_random_mask(rng, space)
    allowed = np.flatnonzero(codec.encode_mask(mask))
    assert {codec.encode(space.sample(mask)) for _ in range(30 * len(allowed))} == set(allowed)


def test_multidiscrete_indices_are_row_major():
    assert ActionCodec(MultiDiscrete([2, 3], start=[1, 5])).decode(4).tolist() == [2, 6]


def test_a_flat_mask_of_a_nested_space_has_one_flag_per_combination():
    codec = ActionCodec(Dict(gear=Discrete(2), lamps=MultiBinary(2)))
    assert np.flatnonzero(codec.encode_mask(np.arange(8) == 6)).tolist() == [6]
    assert (codec.decode(6)["gear"], codec.decode(6)["lamps"].tolist()) == (1, [1, 0])
