"""Additivity from transitions alone: how much an unrestricted fit gains on an additive one, out of sample."""

import copy
from dataclasses import replace

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from mafqi.agents.data.dataset import Dataset, find_episode_starts
from mafqi.agents.data.features import assign_blocks, encode_transitions
from mafqi.agents.regressors import BATCH_SIZE, InputSelector, Regressors
from mafqi.diagnosis import shares
from mafqi.diagnosis.shares import AdditivityResult, Share
from mafqi.envs.game import Array

_MIN_TRANSITIONS, _MIN_BLOCKS = 500, 20
_WEIGHTS_PER_INPUT = 3
_AGENT_WIDTH, _JOINT_WIDTH = 48, 128
_VALIDATION_COUNT = 20
_ALL_STEPS = "all steps"


class FitComparison:
    """One dataset, split by episode into training, validation and test rows."""

    def __init__(self, dataset: Dataset, rng: Generator) -> None:
        self.dataset, self.rng, self.blocks = dataset, rng, assign_blocks(dataset)
        self.x = encode_transitions(dataset, dataset["actions"])
        self.observation_size = dataset["observations"].shape[2]
        fold = (rng.permutation(self.blocks[-1] + 1) % 10)[self.blocks]
        self.split = torch.from_numpy(np.flatnonzero(fold > 3)), torch.from_numpy(np.flatnonzero(fold == 3))
        is_test, is_first = fold < 3, find_episode_starts(dataset)
        self.test_masks = {_ALL_STEPS: is_test}
        if not is_first.all():
            self.test_masks |= {"first steps": is_test & is_first, "later steps": is_test & ~is_first}
        # A small dataset is fitted for about 40 epochs.
        self.update_count = min(int(np.clip(len(fold) // 30, 400, 3000)), len(fold) // 10)

    def measure_reward(self) -> AdditivityResult:
        return self._compare_fits(self.dataset["rewards"][:, None], _select_own, self.test_masks)

    def measure_kernel(self) -> AdditivityResult:
        name = "states" if "states" in self.dataset else "observations"
        next_states = self.dataset[f"next_{name}"]
        if self.dataset["terminated"].all():
            return AdditivityResult([Share(_ALL_STEPS, 0.0, 0.0, 0.0, note="every step ends the episode")])
        result = self._compare_fits(self._compute_features(next_states), _select_own, self.test_masks)
        if result.is_additive is False:
            return result
        # Where agents observe each other and move slowly, each can predict nearly all of the next state.
        # But under an additive kernel, the change is also a sum over the actions, given all observations.
        features = self._compute_features(np.subtract(next_states, self.dataset[name], dtype=float))
        test_masks = {"changes of state": self.test_masks[_ALL_STEPS]}
        change_result = self._compare_fits(features, self._select_own_action, test_masks)
        return AdditivityResult(result.parts + change_result.parts, change_result.pairs)

    def _compute_features(self, states: Array) -> Array:
        terminated = self.dataset["terminated"]
        return shares.make_random_features(states, terminated, self.rng)(states, terminated)

    def _select_own_action(self, x: Tensor) -> Tensor:
        observations, actions = x.tensor_split([self.observation_size], 2)
        return torch.cat([_select_joint(observations).expand(-1, x.shape[1], -1), actions], 2)

    def _compare_fits(
        self, values: Array, select_inputs: InputSelector, test_masks: dict[str, Array]
    ) -> AdditivityResult:
        is_small = len(values) < _MIN_TRANSITIONS
        note = f"there are fewer than {_MIN_TRANSITIONS} transitions" * is_small
        if note := note or shares.describe_sparsity(values):
            return AdditivityResult([Share(next(iter(test_masks)), note=note)])
        y = values - values.mean(0, dtype=float)
        y = (y / y.std()).astype(np.float32)
        errors, joint_model = self._compute_errors(torch.from_numpy(y), select_inputs)
        result = AdditivityResult([self._estimate_share(*item, y, *errors) for item in test_masks.items()])
        if result.is_additive is not False:
            return result
        x = self.x.numpy()[self.rng.permutation(np.flatnonzero(test_masks[result.deciding_part.data]))]
        other = np.roll(x, 1, axis=0)
        if select_inputs is not _select_own:  # swap the actions alone
            other[..., : self.observation_size] = x[..., : self.observation_size]
        pairs = shares.find_interacting_pairs(
            lambda x, seed: joint_model.predict_sum(torch.from_numpy(x)).numpy(), x, other
        )
        return replace(result, pairs=pairs)

    def _compute_errors(self, y: Tensor, select_inputs: InputSelector) -> tuple[list[Array], Regressors]:
        """Each row's squared error under the additive and the unrestricted fit, and the joint network."""

        def fit_model(select_inputs: InputSelector, width: int, targets: Tensor) -> tuple[Tensor, Regressors]:
            model = Regressors(select_inputs, self.x, width, y.shape[1], self.rng)
            return _fit_sum(model, self.x, targets, self.split, self.update_count, self.rng), model

        residual = y - fit_model(select_inputs, _AGENT_WIDTH, y)[0]
        joint_part, joint_model = fit_model(_select_joint, _JOINT_WIDTH, residual)
        # The joint network also corrects the first fit's approximation error, which is not interaction.
        additive_part = fit_model(select_inputs, _AGENT_WIDTH, joint_part)[0]
        return [(residual - x).square().sum(1).numpy() for x in (additive_part, joint_part)], joint_model

    def _estimate_share(
        self, name: str, mask: Array, y: Array, additive_error: Array, joint_error: Array
    ) -> Share:
        blocks, block_indices = np.unique(self.blocks[mask], return_inverse=True)
        if len(blocks) < _MIN_BLOCKS:
            return Share(name, note="too few episodes")
        if note := shares.describe_sparsity(y[mask]):
            return Share(name, note=f"{note} in the held-out episodes")
        total, noise = np.square(y[mask] - y[mask].mean(0)).sum(1), joint_error[mask]
        sums = [np.bincount(block_indices, error - noise) for error in (additive_error[mask], total)]
        # A fit of p weights to n noisy rows cannot detect an effect below p / n of the noise's variance.
        # This is an approximation, not a bound. There are twice as many training rows as test rows.
        weight_count = _WEIGHTS_PER_INPUT * self.x[0].numel()
        undetectable = float(noise.sum()) / len(blocks) * weight_count / (2 * len(noise))
        share = shares.estimate_share(name, sums[0], sums[1], undetectable)
        return replace(share, unexplained=min(float(noise.sum() / total.sum()), 1.0))


def _fit_sum(
    model: Regressors, x: Tensor, y: Tensor, split: tuple[Tensor, Tensor], update_count: int, rng: Generator
) -> Tensor:
    """Fit the networks' sum to `y`, keep the weights with the lowest validation loss, and predict all rows.

    `split` holds the indices of the training rows and of the validation rows.
    """
    training_rows, validation_rows = split
    # Dividing by the targets' magnitude keeps the gradients above Adam's epsilon.
    magnitude = max(float(y[training_rows].square().mean().sqrt()), 1e-6)
    validation_x, validation_y = x[validation_rows], y[validation_rows]
    best_loss, best_weights = float(validation_y.square().mean()), copy.deepcopy(model.state_dict())
    for factors in np.array_split(np.linspace(1, 0, update_count, endpoint=False), _VALIDATION_COUNT):
        draws = torch.from_numpy(rng.integers(len(training_rows), size=(len(factors), BATCH_SIZE)))
        for learning_rate_factor, rows in zip(factors.tolist(), training_rows[draws], strict=True):
            error = model(x.index_select(0, rows)).sum(1) - y.index_select(0, rows)
            model.minimize_error(error / magnitude, learning_rate_factor)
        if (loss := float((model.predict_sum(validation_x) - validation_y).square().mean())) < best_loss:
            best_loss, best_weights = loss, copy.deepcopy(model.state_dict())
    model.load_state_dict(best_weights)
    return model.predict_sum(x)


def _select_own(x: Tensor) -> Tensor:
    return x


def _select_joint(x: Tensor) -> Tensor:
    return x.flatten(1)[:, None]
