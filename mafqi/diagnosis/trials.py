"""Short training runs of each mixer, and a pooled one in which every agent reads all observations."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.agents.algorithms import ALGORITHMS
from mafqi.agents.algorithms.base import Algorithm, AlgorithmContext, Mixer
from mafqi.agents.data.actor import NonFiniteError
from mafqi.agents.data.batch import Inputs
from mafqi.agents.networks.agents import Agents
from mafqi.agents.networks.mlp import MLP
from mafqi.agents.networks.state import get_state_space
from mafqi.config import Config
from mafqi.config.env_source import Env
from mafqi.config.models import AlgorithmClass
from mafqi.diagnosis.advice import MIXERS, RANDOM, Advice, has_failed, make_advice, select_mixer
from mafqi.diagnosis.evaluators import PolicyEvaluator
from mafqi.diagnosis.transitions import NUM_ENVS
from mafqi.envs import Game
from mafqi.training.session import Session

ReportProgress = Callable[[str, float], object]  # takes a label, and the fraction of a stage just completed

_DEFAULT_GAMMA = 0.95
_HIDDEN_SIZES = (64, 64)
_ITERATION_COUNT, _MAX_COLLECT_STEPS = 80, 5000
_MAX_RESTARTS = 3


def make_trial_config(config: Config, steps: int, game: Game | None) -> Config:
    """The trial runs' own settings, so that the advice does not change with the defaults of `train`."""
    collect_steps = int(np.clip(steps // _ITERATION_COUNT, NUM_ENVS, _MAX_COLLECT_STEPS))
    return replace(
        config,
        steps=steps,
        gamma=game.gamma if game else _DEFAULT_GAMMA if config.gamma is None else config.gamma,
        n_envs=NUM_ENVS,
        collect_steps=collect_steps,
        # These match PooledAgents, so that only the observations set the pooled trial run apart.
        network="mlp",
        hidden_sizes=_HIDDEN_SIZES,
        layer_norm=False,
        share=False,
        # With a lower rate or fewer updates, a mixer stays close to a sum and converges to VDN's policy.
        optimizer="soap",
        learning_rate=8e-3,
        gradient_steps=int(np.clip(collect_steps // 6, 10, 100)),
        batch_size=256,
        weight_decay=0.0 if game else 0.05,
        early_share=0.3 if game else 0.0,
        greedy_share=0.0,
        exploration_temperature=0.0,
        advantage_weight=0.0,
        conservatism=0.0,
        td_lambda=0.0,
        exploration_final_eps=0.1,
        exploration_fraction=0.5,
        # Left at None, these would be measured by stepping the env again for each trial run.
        bootstrap_truncation=True,
        eval_episodes=1,
    )


def compare_mixers(
    config: Config, env: Env | None, evaluate_policy: PolicyEvaluator, report_progress: ReportProgress
) -> Advice:
    """Train each mixer, and then the simplest sufficient one with pooled observations."""
    returns, diverged = {RANDOM: evaluate_policy(None)}, set[str]()

    def run_trial(name: str, algorithm_class: AlgorithmClass, baseline: str) -> None:
        """Keep the best of up to 1 + _MAX_RESTARTS seeds. `baseline` is a simpler trial run, or `name`."""
        for restart in range(1 + _MAX_RESTARTS):
            session = Session(replace(config, seed=config.seed ^ restart), env, algorithm_class)
            is_stable = _train(session, f"trial run: {name}", report_progress, weight=float(not restart))
            samples = evaluate_policy(session.learner.algorithm.agents)
            if not restart or (is_stable and (name in diverged or samples.mean() > returns[name].mean())):
                returns[name] = samples
                (diverged.discard if is_stable else diverged.add)(name)
            if not has_failed(returns, name, baseline):
                break

    for mixer in MIXERS:
        run_trial(mixer, ALGORITHMS[mixer], MIXERS[0])
    mixer = select_mixer(returns, diverged)[0]
    pooled_class = make_pooled_algorithm(ALGORITHMS[mixer])
    run_trial(f"{mixer}, all observations", pooled_class, mixer)
    return make_advice(returns, diverged)


def _train(session: Session, label: str, report_progress: ReportProgress, weight: float) -> bool:
    """Returns whether the values stayed in bounds."""
    try:
        for iteration in session:
            report_progress(label, weight * iteration.steps / session.total_steps)
    except NonFiniteError:
        if session.is_consistent:  # the env returned it
            raise
        return False
    return session.progress.diverged_at is None


class PooledAgents(Agents):
    """Takes the inputs of `spec`, and gives every agent the observations and presence flags of all."""

    def __init__(self, spec: TeamSpec, input_clip: float) -> None:
        def make_network(space: Space[Any], n_actions: int, n_agents: int) -> MLP:
            options: dict[str, Any] = {"n_agents": n_agents, "has_dynamic_agents": spec.has_dynamic_agents}
            return MLP(space, n_actions, hidden_sizes=_HIDDEN_SIZES, layer_norm=False, **options)

        joint_space = get_state_space(replace(spec, state_space=None, has_dynamic_agents=True))
        pooled_spec = replace(spec, observation_spaces=[joint_space] * spec.n_agents)
        super().__init__(pooled_spec, make_network, share=False, input_clip=input_clip)

    def unroll(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        return super().unroll(_pool_observations(inputs))

    def update_normalizer(self, inputs: Inputs, valid_mask: Tensor) -> None:
        super().update_normalizer(_pool_observations(inputs), valid_mask)


def _pool_observations(inputs: Inputs) -> Inputs:
    joint = torch.cat([inputs.observations, inputs.agent_mask[..., None]], 3).flatten(2)
    return inputs._replace(observations=joint[:, :, None].expand(*inputs.agent_mask.shape, -1))


def make_pooled_algorithm(algorithm_class: AlgorithmClass) -> type[Algorithm]:
    """`algorithm_class` on PooledAgents. The env, the replay buffer and any log stay as they are."""
    is_mixer = issubclass(algorithm_class, Mixer)
    base_class: Any = Algorithm if is_mixer else algorithm_class

    class PooledAlgorithm(base_class):  # type: ignore[misc]
        uses_state = algorithm_class.uses_state

        def __init__(self, context: AlgorithmContext) -> None:
            agents = PooledAgents(context.agents.spec, context.agents.normalizer.clip)
            mixers = [algorithm_class(*context.sizes)] if is_mixer else []  # type: ignore[arg-type, call-arg]
            super().__init__(replace(context, agents=agents), *mixers)

    return PooledAlgorithm
