"""Hidden states for sampled sequences, and their division into the shorter sequences of a fit."""

import torch
from torch import Tensor

from mafqi.agents.data.batch import Batch, Inputs, map_tensors
from mafqi.agents.networks.agents import Agents


def add_hidden_states(agents: Agents, batch: Batch, hidden_state: Tensor | None = None) -> Batch:
    """`batch` with `hidden_state` before its inputs, and the one a step later before its next inputs."""
    if not agents.hidden_size:
        return batch
    next_hidden_state = _advance(agents, batch.inputs, slice(1), hidden_state)
    return batch._replace(
        inputs=batch.inputs._replace(hidden_state=hidden_state),
        next_inputs=batch.next_inputs._replace(hidden_state=next_hidden_state),
    )


@torch.no_grad()
def split_sequences(
    agents: Agents, batch: Batch, targets: dict[str, Tensor], length: int
) -> tuple[Batch, dict[str, Tensor]]:
    """From (batch, time, ...) to (batch * time / length, length, ...), each with its initial hidden state."""

    def split(tensor: Tensor) -> Tensor:
        return tensor.unflatten(1, (-1, length)).flatten(0, 1)  # type: ignore[no-any-return]

    parts = map_tensors(split, batch)
    if agents.hidden_size:
        states = [batch.reward.new_zeros(len(batch.reward), agents.spec.n_agents, agents.hidden_size)]
        for end in range(length, batch.reward.shape[1], length):
            states.append(_advance(agents, batch.inputs, slice(end - length, end), states[-1]))
        parts = add_hidden_states(agents, parts, torch.stack(states, 1).flatten(0, 1))
    return parts, map_tensors(split, targets)


def _advance(agents: Agents, inputs: Inputs, steps: slice, hidden_state: Tensor | None) -> Tensor:
    result = agents.unroll(map_tensors(lambda x: x[:, steps], inputs)._replace(hidden_state=hidden_state))[1]
    assert result is not None
    return result
