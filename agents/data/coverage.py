"""How much a log explores. Action frequencies cannot show it: a deterministic policy may use every action."""

from dataclasses import dataclass

import numpy as np
import torch

from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.agents.data.dataset import Dataset, select_transitions
from mafqi.agents.data.features import make_standardizer
from mafqi.agents.regressors import BATCH_SIZE, Regressors
from mafqi.agents.runtime import configure_torch
from mafqi.envs.game import Array

_MAX_TRANSITIONS, _MAX_NUMBERS = 40_000, 4_000_000
_MAX_UPDATES, _WIDTH = 150, 32


@dataclass(frozen=True)
class Coverage:
    """For each agent: how often it took its least likely action, and how often uniform play would have."""

    rare_counts: Array
    uniform_counts: Array

    @property
    def ratios(self) -> Array:
        """0 for a deterministic policy, epsilon for an epsilon-greedy one, and 1 for uniform play."""
        return self._divide(self.rare_counts)

    @property
    def upper_bounds(self) -> Array:
        """The ratios plus three standard errors, which is 1 unless the log is narrower than uniform play."""
        return self._divide(self.rare_counts + 3 * np.sqrt(self.rare_counts + 1))

    def _divide(self, counts: Array) -> Array:
        """An agent that never had a choice is fully covered."""
        ratios = np.divide(counts, self.uniform_counts, np.ones(len(counts)), where=self.uniform_counts > 0)
        return ratios.clip(max=1)


def measure_coverage(dataset: Dataset, spec: TeamSpec) -> Coverage:
    """Predict each agent's action from its observation, and count on transitions that the fit did not see.

    The seed is fixed, so that all the seeds of a sweep get equal defaults.
    """
    rng = np.random.default_rng(0)
    size = min(_MAX_TRANSITIONS, _MAX_NUMBERS // (spec.n_agents * (spec.observation_size + spec.n_actions)))
    dataset = select_transitions(dataset, rng.permutation(len(dataset["rewards"]))[: max(size, 200)])
    is_taken = dataset["actions"][..., None] == np.arange(spec.n_actions)
    is_allowed = np.broadcast_to(dataset.get("masks", np.True_) & spec.action_mask, is_taken.shape)
    option_counts = np.where(dataset.get("present", np.True_), is_allowed.sum(2), 0)
    has_choice, split = option_counts > 1, (len(is_taken) + 1) // 2
    observations = torch.from_numpy(make_standardizer(dataset["observations"])(dataset["observations"]))
    # Relative to uniform play, so that an action that is seldom allowed does not look unlikely.
    targets = torch.tensor(is_taken - 1 / option_counts.clip(min=1)[..., None], dtype=torch.float32)
    weights = torch.from_numpy(is_allowed & has_choice[..., None])
    with configure_torch(1), torch.enable_grad():
        model = Regressors(lambda x: x, observations, _WIDTH, spec.n_actions, rng)
        update_count = min(split // 16 + 10, _MAX_UPDATES)
        for learning_rate_factor in np.linspace(1, 0, update_count, endpoint=False).tolist():
            rows = torch.from_numpy(rng.integers(split, size=BATCH_SIZE))
            error = (model(observations[rows]) - targets[rows]) * weights[rows]
            model.minimize_error(error, learning_rate_factor)
        predictions = model.predict(observations).numpy()
    is_rare = np.where(is_allowed, predictions, np.inf).argmin(2) == dataset["actions"]
    uniform_shares = has_choice / option_counts.clip(min=1)
    return Coverage((is_rare & has_choice)[split:].sum(0), uniform_shares[split:].sum(0))
