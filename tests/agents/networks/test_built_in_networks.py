import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict
from learner_tools import make_agents, make_generator, make_inputs, make_spec

from mafqi import InputError

ROWS_SPACE = Box(0, 1, (4, 2))


@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{}, {"layer_norm": True}, {"network": "gru"}, {"network": "cnn"}, {"network": "attention"}],
    ids=str,
)
def test_an_agent_reads_only_its_own_observation(settings, share):
    spec = make_spec([ROWS_SPACE] * 3)
    agents, observations = (
        make_agents(spec, share=share, **settings),
        torch.randn(5, 2, 3, 8, generator=make_generator()),
    )
    changed = observations + torch.tensor([0.0, 1.0, 0.0])[:, None]
    differs = agents(make_inputs(spec, observations)) != agents(make_inputs(spec, changed))
    assert differs.movedim(2, 0).flatten(1).any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("share", [False, True])
def test_a_gru_gives_the_same_utilities_step_by_step(share):
    spec = make_spec()
    agents, observations = (
        make_agents(spec, "gru", share=share),
        torch.randn(2, 5, 3, 2, generator=make_generator()),
    )
    hidden_state, steps = None, []
    for step in observations.split(1, dim=1):
        utilities, hidden_state = agents.unroll(make_inputs(spec, step)._replace(hidden_state=hidden_state))
        steps.append(utilities)
    torch.testing.assert_close(torch.cat(steps, 1), agents(make_inputs(spec, observations)))
    assert not torch.allclose(steps[-1], agents(make_inputs(spec, observations[:, -1:])))


@pytest.mark.parametrize("share", [False, True])
def test_attention_is_invariant_to_the_order_of_rows(share):
    spec = make_spec([Dict(others=ROWS_SPACE, own=Box(0, 1, (2,)))] * 2)
    agents = make_agents(spec, "attention", share=share)
    # Each row has its own mean, so statistics per row would break the invariance. The last row is `own`.
    rows = torch.randn(50, 1, 2, 5, 2, generator=make_generator()) + torch.arange(5)[:, None]
    agents.update_normalizer(make_inputs(spec, rows.flatten(3)), torch.ones(50, 1, dtype=torch.bool))
    original, permuted, exchanged = (
        agents(make_inputs(spec, rows[..., order, :].flatten(3)))
        for order in ([0, 1, 2, 3, 4], [2, 0, 3, 1, 4], [4, 1, 2, 3, 0])
    )
    torch.testing.assert_close(permuted, original)
    assert not torch.allclose(exchanged, original, atol=1e-3)


def test_attention_needs_rows():
    with pytest.raises(InputError, match=r"axes \(row, feature\)"):
        make_agents(make_spec(), "attention")


@pytest.mark.parametrize("shape", [(16, 16), (3, 20, 17), (100, 60, 3), (2, 2, 1), (1, 200, 1)], ids=str)
def test_the_cnn_accepts_any_image_layout(shape):
    spec = make_spec([Box(0, 255, shape, np.uint8)] * 2)
    images = torch.randint(
        256, (2, 1, 2, spec.observation_size), generator=make_generator(), dtype=torch.uint8
    )
    utilities = make_agents(spec, "cnn")(make_inputs(spec, images))
    assert utilities.shape == (2, 1, 2, 3) and not torch.equal(*utilities)
