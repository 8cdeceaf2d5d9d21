import pytest
import torch
from learner_tools import make_agents, make_generator, make_inputs, make_spec

from mafqi.agents.data.batch import Batch
from mafqi.agents.data.sequences import add_hidden_states, split_sequences


@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize("length", [1, 2, 6])
def test_split_sequences_give_the_utilities_of_one_unroll(length, share):
    spec, generator = make_spec(has_dynamic_agents=True), make_generator()
    agents = make_agents(spec, "gru", share=share)
    observations, is_present = (
        torch.randn(4, 7, 3, 2, generator=generator),
        torch.rand(4, 7, 3, generator=generator) < 0.8,
    )
    expected = agents(make_inputs(spec, observations, is_present))
    inputs, next_inputs = (
        make_inputs(spec, observations[:, t], is_present[:, t]) for t in (slice(6), slice(1, 7))
    )
    reward = torch.arange(24.0).view(4, 6)
    batch = Batch(inputs, torch.zeros(4, 6, 3), reward, reward, next_inputs, reward >= 0)
    parts, targets = split_sequences(agents, batch, {"value": reward}, length)
    assert parts.reward.tolist() == targets["value"].tolist() == reward.view(-1, length).tolist()
    for result in (parts, add_hidden_states(agents, batch)):
        torch.testing.assert_close(agents(result.inputs).reshape(4, 6, 3, 3), expected[:, :-1])
        torch.testing.assert_close(agents(result.next_inputs).reshape(4, 6, 3, 3), expected[:, 1:])
