"""Multi-agent fitted Q-iteration: Algorithm 1 of Dou, Kuba and Yang (2022), for every algorithm and env."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mafqi.agents.algorithms import Algorithm
from mafqi.agents.algorithms.conservatism import compute_team_penalty
from mafqi.agents.data.actor import Episode, NonFiniteError, Rollout, draw_seed
from mafqi.agents.data.batch import Batch, map_tensors
from mafqi.agents.data.collectors import Collector
from mafqi.agents.data.replay import ReplayBuffer
from mafqi.agents.data.sequences import add_hidden_states, split_sequences
from mafqi.agents.graphs import GraphedFunction
from mafqi.agents.optimizer import SOAP, make_optimizer
from mafqi.agents.runtime import seed_global_rng
from mafqi.envs.errors import InputError

Targets = dict[str, Tensor]
Guard = Callable[[], contextlib.AbstractContextManager[object]]

# Targets are computed in chunks of about this many activations, which on a CPU stay in its cache.
_CHUNK_ACTIVATIONS = {"cpu": 1 << 19, "cuda": 1 << 26}
_MAX_LAMBDA_STEPS = 64
_EARLY_STEPS = 5
# The rest of a run plays greedily, because only that data corrects the cycles that a greedy policy stays in.
_SOFTMAX_FRACTION = 0.85


@dataclass(frozen=True)
class LearnerConfig:
    """The fields of `mafqi.Config` that the learner reads, with every default decided."""

    sample_size: int
    early_share: float
    td_lambda: float
    sequence_length: int
    gradient_steps: int
    batch_size: int
    optimizer: str
    learning_rate: float
    weight_decay: float
    max_grad_norm: float
    conservatism: float = 0.0
    exploration_temperature: float = 0.0
    replay: bool = True
    target_update_interval: int = 1


class Schedule(NamedTuple):
    """What changes from one iteration to the next."""

    seed: int
    steps_per_env: int
    epsilon: float
    learning_rate_factor: float
    progress: float
    iteration_index: int = 0


class Iteration(NamedTuple):
    steps: int
    episodes: list[Episode]  # those that ended
    metrics: dict[str, float]  # "loss" is in the env's units, squared
    max_target: float
    max_reward: float
    action_counts: Tensor  # (agent, action): in the new steps, or without any in the sample


class Learner:
    def __init__(
        self, algorithm: Algorithm, collector: Collector, buffer: ReplayBuffer, config: LearnerConfig
    ) -> None:
        self.algorithm, self.collector, self.buffer, self.config = algorithm, collector, buffer, config
        self.optimizer = make_optimizer(config.optimizer, algorithm, config.weight_decay)
        self._compute_targets = GraphedFunction(self.compute_targets, algorithm, "the targets")
        self._train_step = GraphedFunction(self.train_step, algorithm, "the gradient step")

    def iterate(self, schedule: Schedule, while_collecting: Guard = contextlib.nullcontext) -> Iteration:
        """One iteration of Algorithm 1. Only the collection can be interrupted without loss."""
        generator = torch.Generator(self.buffer.device).manual_seed(schedule.seed)
        self.algorithm.progress.fill_(schedule.progress)

        # 1. Collect transitions.
        temperature = self.config.exploration_temperature * max(
            0.0, 1 - schedule.progress / _SOFTMAX_FRACTION
        )
        with while_collecting():
            rollout = self.collector.collect(
                self.algorithm.agents, schedule.steps_per_env, schedule.epsilon, generator, temperature
            )
        if rollout:
            if not self.config.replay:
                self.buffer.discard_transitions()
            self.buffer.add(rollout.rows, rollout.row_mask)

        # 2. Sample n of them.
        batch = self.sample(generator)

        with seed_global_rng(draw_seed(generator)):  # for dropout and the like
            # 3. Compute the targets Y = R + gamma Q_k(s', a*), where each agent picks its own part of a*.
            targets = self._compute_targets(batch)

            # 4. Fit Q_{k+1} to them by least squares.
            if schedule.iteration_index % self.config.target_update_interval == 0:
                self.algorithm.update_target_network()
            metrics = self.fit(batch, targets, schedule.learning_rate_factor, generator)

        max_target, max_reward = (
            float(x[batch.valid_mask].abs().max()) for x in (targets["value"], batch.reward)
        )
        self._check_finite(metrics["loss"], max_target)
        steps = schedule.steps_per_env * self.buffer.num_envs
        episodes, action_counts = rollout.episodes if rollout else [], _count_actions(rollout, batch)
        return Iteration(steps, episodes, metrics, max_target, max_reward, action_counts)

    def sample(self, generator: torch.Generator) -> Batch:
        """Sequences as long as the targets need. Recurrent agents need them to start with their episodes."""
        config = self.config
        if not self.algorithm.agents.hidden_size:
            # At the end of a sequence, lambda to the power of its length is about 5%.
            length = (
                min(round(3 / max(1 - config.td_lambda, 1e-3)), _MAX_LAMBDA_STEPS) if config.td_lambda else 1
            )
            count = math.ceil(config.sample_size / length)
            return self.buffer.sample(count, length, generator, config.early_share, _EARLY_STEPS)
        length = self._get_fit_length() * math.ceil(self._get_episode_length() / config.sequence_length)
        batch = self.buffer.sample(
            math.ceil(config.sample_size / length),
            length,
            generator,
            early_share=1,
            with_previous_actions=self.algorithm.agents.takes_actions,
        )
        return batch._replace(valid_mask=batch.valid_mask.cummin(1).values)  # one episode per sequence

    @torch.no_grad()
    def compute_targets(self, batch: Batch) -> Targets:
        _, length, n_agents, feature_size = batch.inputs.observations.shape
        row_count = _CHUNK_ACTIVATIONS[self.buffer.device.type] // (n_agents * max(feature_size, 64))
        chunk_size = max(row_count // length, 32 if self.algorithm.agents.hidden_size else 1)
        parts = []
        for start in range(0, len(batch.reward), chunk_size):
            chunk = map_tensors(itemgetter(slice(start, start + chunk_size)), batch)
            parts.append(self.algorithm.compute_targets(add_hidden_states(self.algorithm.agents, chunk)))
            _check_targets(self.algorithm, parts[-1], chunk.reward.shape)
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def fit(
        self, batch: Batch, targets: Targets, learning_rate_factor: float, generator: torch.Generator
    ) -> dict[str, float]:
        """Minibatch gradient steps from the current weights. Returns the mean of each metric."""
        algorithm = self.algorithm
        # A fit with a small learning rate could not make up for the sampling noise in a quick rescaling.
        algorithm.update_normalizers(batch, targets["value"], rate=min(1.0, 2 * learning_rate_factor))
        for group in self.optimizer.param_groups:
            group["lr"].fill_(learning_rate_factor * self.config.learning_rate)
        batch, targets = split_sequences(algorithm.agents, batch, targets, self._get_fit_length())
        algorithm.train()
        history = []
        for indices in self._draw_minibatch_indices(batch.valid_mask, generator):
            history.append(self._train_step(batch, targets, indices))
            if isinstance(self.optimizer, SOAP):
                self.optimizer.update_preconditioners()
        algorithm.eval()
        means = {name: torch.stack([step[name] for step in history]).mean() for name in history[0]}
        means["loss"] = means["loss"].double() * algorithm.value_normalizer.scale.double().square()
        return {
            name: float(value)
            for name, value in (means | self._measure_step(*_select((batch, targets), indices))).items()
        }

    def train_step(self, batch: Batch, targets: Targets, indices: Tensor) -> dict[str, Tensor]:
        """One gradient step on the rows `indices`. Its shapes are fixed, and it reads nothing back."""
        batch, targets = _select((batch, targets), indices)
        with torch.enable_grad():
            loss, metrics = _check_loss(self.algorithm, self.algorithm.compute_loss(batch, targets))
            objective = loss
            if self.config.conservatism:
                penalty = compute_team_penalty(self.algorithm, batch)
                objective = loss + self.config.conservatism * penalty
                metrics = metrics | {"conservative_penalty": penalty}
            self.optimizer.zero_grad()
            objective.backward()
        if self.config.max_grad_norm:
            norm = nn.utils.clip_grad_norm_(
                self.algorithm.parameters(), self.config.max_grad_norm, foreach=True
            )
            metrics = metrics | {"gradient_norm": norm}
        (self.optimizer.update_parameters if isinstance(self.optimizer, SOAP) else self.optimizer.step)()
        self.algorithm.agents.project()
        return {name: value.detach().float() for name, value in (metrics | {"loss": loss}).items()}

    @torch.no_grad()
    def _measure_step(self, batch: Batch, targets: Targets) -> dict[str, Tensor]:
        """Metrics of a fit's last minibatch alone, since they would slow every step."""
        q = self.algorithm.compute_team_q(batch.inputs, batch.actions)
        metrics = {
            "q_mean": q[batch.valid_mask].mean(),
            "target_mean": targets["value"][batch.valid_mask].mean(),
        }
        if not self.config.max_grad_norm:  # clipping has reported the norm before it
            gradients = [p.grad for p in self.algorithm.parameters() if p.grad is not None]
            metrics["gradient_norm"] = nn.utils.get_total_norm(gradients)
        return metrics

    def _draw_minibatch_indices(self, valid_mask: Tensor, generator: torch.Generator) -> Tensor:
        """Shuffled passes over the sequences that hold a valid step, with axes (minibatch, sequence)."""
        candidates = valid_mask.any(1).nonzero()[:, 0]
        size = max(1, min(self.config.batch_size, self.config.sample_size) // valid_mask.shape[1])
        total = self.config.gradient_steps * size
        passes = [
            torch.randperm(len(candidates), generator=generator, device=generator.device)
            for _ in range(math.ceil(total / len(candidates)))
        ]
        return candidates[torch.cat(passes)[:total]].view(-1, size)

    def _get_episode_length(self) -> int:
        return min(self.buffer.max_episode_step, self.buffer.capacity // self.buffer.num_envs)

    def _get_fit_length(self) -> int:
        """The steps that a gradient goes back: an equal part of the longest episode, <= sequence_length."""
        if not self.algorithm.agents.hidden_size:
            return 1
        episode_length = self._get_episode_length()
        return math.ceil(episode_length / math.ceil(episode_length / self.config.sequence_length))

    def _check_finite(self, loss: float, max_target: float) -> None:
        max_weight = nn.utils.get_total_norm(list(self.algorithm.parameters()), math.inf)
        if not math.isfinite(loss + float(max_weight.detach())):
            cause = (
                "the networks or the mixer produced it"
                if math.isfinite(max_target)
                else "the targets overflowed"
            )
            raise NonFiniteError(
                f"The loss is not finite: {cause}. Start a new run with a lower --learning-rate or --gamma."
            )


def _select[T](value: T, indices: Tensor) -> T:
    return map_tensors(lambda tensor: tensor.index_select(0, indices), value)


def _count_actions(rollout: Rollout | None, batch: Batch) -> Tensor:
    actions, mask = batch.actions, batch.inputs.agent_mask & batch.valid_mask[..., None]
    if rollout:
        rows = rollout.rows
        # A row holds the actions that led to it, which the agents of the row before it chose.
        was_present = torch.cat([rows.agent_mask[:, :1], rows.agent_mask[:, :-1]], 1)
        actions, mask = rows.actions, was_present & (rollout.row_mask & (rows.episode_step > 0))[..., None]
    counts = actions.new_zeros(batch.inputs.action_mask.shape[2:])
    return counts.scatter_add_(1, actions.flatten(0, 1).T, mask.flatten(0, 1).T.long())


def _check_loss(algorithm: Algorithm, result: object) -> tuple[Tensor, dict[str, Tensor]]:
    match result:
        case (Tensor() as loss, dict() as metrics):
            if all(isinstance(x, Tensor) and x.numel() == 1 for x in (loss, *metrics.values())):
                return loss, metrics
    raise InputError(
        f"{type(algorithm).__name__}.compute_loss must return (loss, metrics): a scalar tensor, and a dict "
        "of scalar tensors, which may be empty."
    )


def _check_targets(algorithm: Algorithm, targets: object, shape: torch.Size) -> None:
    is_dict = isinstance(targets, dict) and "value" in targets
    if not (is_dict and all(isinstance(x, Tensor) and x.shape[:2] == shape for x in targets.values())):  # type: ignore[attr-defined]
        raise InputError(
            f"{type(algorithm).__name__}.compute_targets must return a dict that has the key 'value', and "
            f"whose tensors have the leading axes (batch, time) = {tuple(shape)}."
        )
