"""An algorithm's base classes: `Mixer` for the team's value alone, and `Algorithm` for everything."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mafqi.agents.data.batch import Batch, Inputs
from mafqi.agents.networks.agents import Agents
from mafqi.agents.networks.normalizers import ValueNormalizer
from mafqi.agents.networks.state import StateEncoder
from mafqi.agents.targets import compute_lambda_returns, compute_masked_argmax, gather_utilities
from mafqi.envs.errors import InputError


class Mixer(nn.Module):
    """Subclass this and write `forward`. Utilities, states and values are all of about unit size."""

    uses_state = True
    dueling = False  # if true, `forward` also takes each agent's best utility and the actions

    def __init__(self, n_agents: int, n_actions: int, state_size: int) -> None:
        super().__init__()

    def forward(self, q: Tensor, state: Tensor) -> Tensor:
        """From q (batch, agent) and state (batch, state_size) to (batch,). It must not fall as a q rises."""
        raise InputError(f"{type(self).__name__} has no forward(q, state). Write one.")


@dataclass(frozen=True)
class AlgorithmContext:
    """What an algorithm is built from."""

    agents: Agents
    state_encoder: StateEncoder | None  # None if the algorithm does not use the state
    td_lambda: float = 0.0
    outlier_threshold: float = torch.inf
    advantage_weight: float = 0.0

    @property
    def sizes(self) -> tuple[int, int, int]:
        """n_agents, n_actions and state_size, which are the arguments of a mixer."""
        state_size = self.state_encoder.output_size if self.state_encoder else 0
        return self.agents.spec.n_agents, self.agents.spec.n_actions, state_size


class Algorithm(nn.Module):
    """Value decomposition by least squares, with `mixer` or else a sum. Override any `compute_` method.

    Rewards, values and targets are in the env's units. The learner optimizes every parameter of this module.
    """

    uses_state = True
    progress: Tensor  # the completed fraction of the run, for schedules

    def __init__(self, context: AlgorithmContext, mixer: Mixer | None = None) -> None:
        super().__init__()
        self.agents, self.state_encoder, self.mixer = context.agents, context.state_encoder, mixer
        self.td_lambda, self.advantage_weight = context.td_lambda, context.advantage_weight
        self.value_normalizer = (
            ValueNormalizer(0.0, context.outlier_threshold)
            if context.agents.standardize
            else ValueNormalizer(1.0)
        )
        self.target_network: Algorithm | None = None
        self.register_buffer("progress", torch.zeros(()), persistent=False)

    def compute_team_q(self, inputs: Inputs, actions: Tensor, utilities: Tensor | None = None) -> Tensor:
        """The team's value (batch, time) of `actions`. `utilities` is `self.agents(inputs)`, if known."""
        utilities = self.agents(inputs) if utilities is None else utilities
        q = gather_utilities(utilities, actions)
        if self.mixer is None:
            return self.value_normalizer.denormalize(q.sum(-1))
        arguments = [q, self.encode_state(inputs)]
        if self.mixer.dueling:
            arguments += [
                gather_utilities(utilities, compute_masked_argmax(utilities, inputs.action_mask)),
                actions,
            ]
        output = self.mixer(*(argument.flatten(0, 1).contiguous() for argument in arguments))
        _check_mixer_output(self.mixer, output, q.shape[:2].numel())
        return self.value_normalizer.denormalize(output.reshape(q.shape[:2]))

    def select_greedy_actions(self, inputs: Inputs) -> Tensor:
        """Each agent's own best allowed action, with axes (batch, time, agent)."""
        return compute_masked_argmax(self.agents(inputs), inputs.action_mask)

    def compute_greedy_value(self, inputs: Inputs) -> Tensor:
        """The value of each agent's own best action. With double Q, the target network gives that value."""
        utilities = self.agents(inputs)
        actions = compute_masked_argmax(utilities, inputs.action_mask)
        if self.target_network is None:
            return self.compute_team_q(inputs, actions, utilities)
        return self.target_network.compute_team_q(inputs, actions)

    def compute_advantage(self, inputs: Inputs, actions: Tensor) -> Tensor:
        """The value of `actions` less that of the greedy ones, with axes (batch, time, ...)."""
        utilities = self.agents(inputs)
        greedy_actions = compute_masked_argmax(utilities, inputs.action_mask)
        greedy_value = self.compute_team_q(inputs, greedy_actions, utilities)
        return self.compute_team_q(inputs, actions, utilities) - greedy_value

    def compute_targets(self, batch: Batch) -> dict[str, Tensor]:
        """Called once per iteration, without gradients. Each tensor has axes (batch, time, ...).

        The entry "value" is required: the value normalizer follows it.
        """
        return {"value": self.compute_returns(batch, self.compute_greedy_value(batch.next_inputs))}

    def compute_loss(self, batch: Batch, targets: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """Called for each minibatch. Returns the loss, and scalar metrics that are logged under train/."""
        error = self.compute_team_q(batch.inputs, batch.actions) - targets["value"]
        return self.compute_squared_loss(batch, error), {}

    def compute_returns(self, batch: Batch, next_value: Tensor) -> Tensor:
        """The lambda-returns that bootstrap from `next_value`, which has axes (batch, time, ...).

        Advantage learning (Bellemare et al. 2016) then lowers the actions that are not greedy.
        """
        reward, discount, valid_mask = (
            _align(x, next_value) for x in (batch.reward, batch.discount, batch.valid_mask)
        )
        returns = compute_lambda_returns(reward, discount, next_value, valid_mask, self.td_lambda)
        if not self.advantage_weight:
            return returns
        advantage = self.compute_advantage(batch.inputs, batch.actions)
        advantage = _align(advantage, returns) if advantage.dim() == 2 else advantage
        return returns + self.advantage_weight * advantage

    def compute_squared_loss(self, batch: Batch, error: Tensor, weight: Tensor | float = 1.0) -> Tensor:
        """The mean over valid steps of `weight` times the square of `error`, in normalized units.

        Beyond the outlier threshold the square continues as a line, as in the Huber loss.
        """
        normalizer, valid_mask = self.value_normalizer, _align(batch.valid_mask, error).expand_as(error)
        halved_squares = nn.functional.huber_loss(
            error / normalizer.scale, torch.zeros_like(error), "none", min(normalizer.outlier_threshold, 1e30)
        )
        return (halved_squares * (2 * weight * valid_mask / valid_mask.sum())).sum()

    def encode_state(self, inputs: Inputs) -> Tensor:
        """The standardized state, (batch, time, state_size). It has no features without `uses_state`."""
        if self.state_encoder is None:
            return self.progress.new_zeros(*inputs.agent_mask.shape[:2], 0)
        state: Tensor = self.state_encoder(inputs)
        return state

    def add_target_network(self) -> None:
        self.target_network = copy.deepcopy(self).requires_grad_(False)

    def update_target_network(self) -> None:
        if self.target_network is not None:
            self.target_network.load_state_dict(self.state_dict(), strict=False)

    def update_normalizers(self, batch: Batch, value_targets: Tensor, rate: float) -> None:
        if self.agents.standardize:
            self.agents.update_normalizer(batch.inputs, batch.valid_mask)
            if self.state_encoder:
                self.state_encoder.update_normalizer(batch.inputs, batch.valid_mask)
            valid = batch.valid_mask
            self.value_normalizer.update(
                value_targets[valid], batch.reward[valid], batch.discount[valid], rate
            )


def _align(tensor: Tensor, other: Tensor) -> Tensor:
    """`tensor`, with axes (batch, time), made to broadcast over any further axes of `other`."""
    return tensor.reshape(*tensor.shape, *[1] * (other.dim() - 2))


def _check_mixer_output(mixer: Mixer, output: object, batch_size: int) -> None:
    shape = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
    if shape not in ((batch_size,), (batch_size, 1), (batch_size, 1, 1)):
        raise InputError(
            f"{type(mixer).__name__}.forward returned {shape} for a batch of {batch_size}. "
            "Return a tensor of shape (batch,)."
        )
