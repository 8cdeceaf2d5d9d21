"""The evaluation of a run that has a log and no env."""

from dataclasses import replace

import torch

from mafqi.agents.data.collectors import Collector
from mafqi.agents.data.log import Log, add_to_buffer
from mafqi.agents.data.replay import ReplayBuffer
from mafqi.agents.data.sequences import add_hidden_states
from mafqi.agents.learner import Learner
from mafqi.envs import compute_ci95
from mafqi.evaluation.fitted_q import FittedQEvaluator
from mafqi.runs.directory import Evaluation
from mafqi.training.session import Session


class HeldOutEvaluator:
    def __init__(self, session: Session, log: Log) -> None:
        self.session, self.log = session, log
        learner, held_out = session.learner, log.held_out
        count, buffer = len(held_out["rewards"]), learner.buffer
        buffer = ReplayBuffer(buffer.layout, 2 * count, 1, buffer.gamma, buffer.device)
        add_to_buffer(buffer, [held_out], session.spec, bool(session.config.bootstrap_truncation))
        config = replace(learner.config, sample_size=count, early_share=0.0, td_lambda=0.0)
        # A learner knows which sequences the networks need. This one never fits.
        sampler = Learner(learner.algorithm, Collector(), buffer, config)
        self._batch = sampler.sample(torch.Generator(buffer.device).manual_seed(session.evaluation_seed))

    def evaluate(self) -> Evaluation:
        """Fitted Q evaluation takes as long as much of a run, so only the last evaluation includes it."""
        session, scores = self.session, self._compute_errors()
        if session.is_finished and self.log.is_ordered:  # a shuffled log does not show where episodes start
            dataset = self.log.sample
            if not session.config.bootstrap_truncation:
                dataset = dataset | {"terminated": dataset["terminated"] | dataset["truncated"]}
            gamma = session.learner.buffer.gamma
            values = FittedQEvaluator(session.spec, dataset, gamma, seed=0)(session.policy.agents)
            scores |= {"estimated_value": float(values.mean()), "estimated_value_ci95": compute_ci95(values)}
        return scores

    @torch.no_grad()
    def _compute_errors(self) -> Evaluation:
        algorithm = self.session.learner.algorithm
        batch = add_hidden_states(algorithm.agents, self._batch)
        targets = batch.reward + batch.discount * algorithm.compute_greedy_value(batch.next_inputs)
        error = algorithm.compute_team_q(batch.inputs, batch.actions) - targets
        has_choice = (batch.inputs.action_mask.sum(-1) > 1) & batch.valid_mask[..., None]
        differs = (algorithm.select_greedy_actions(batch.inputs) != batch.actions) & has_choice
        return {
            "td_error": float(error[batch.valid_mask].square().mean().sqrt()),
            "action_agreement": 1 - int(differs.sum()) / max(int(has_choice.sum()), 1),
        }
