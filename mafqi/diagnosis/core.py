"""`mafqi.diagnose`: runs the tests of additivity and the trial runs, and returns plain data."""

import shlex
import sys
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from mafqi.agents.data.conversion import convert_to_rollout
from mafqi.agents.data.dataset import Dataset, compute_episode_steps, read_dataset
from mafqi.agents.data.log import Log
from mafqi.agents.networks.agents import Agents
from mafqi.agents.runtime import configure_torch
from mafqi.config import Config
from mafqi.config.env_source import Env, EnvSource, open_env_source
from mafqi.config.log_defaults import open_log_source
from mafqi.config.parsing import parse_value
from mafqi.diagnosis import transitions
from mafqi.diagnosis.advice import MARGIN, MIXERS, Advice
from mafqi.diagnosis.evaluators import MonteCarloEvaluator
from mafqi.diagnosis.fits import FitComparison
from mafqi.diagnosis.interchange import run_interchange_test
from mafqi.diagnosis.options import DEFAULT_STEPS, validate_options
from mafqi.diagnosis.shares import TOLERANCE, AdditivityResult, Share
from mafqi.diagnosis.trials import ReportProgress, compare_mixers, make_trial_config
from mafqi.evaluation.fitted_q import FittedQEvaluator
from mafqi.evaluation.loading import SavedPolicy
from mafqi.runs.directory import Run
from mafqi.runs.files import PathLike, replace_own_file

_STAGE_COUNT = 6  # data, fits and four trial runs
_GAME_NUM_ENVS = 1000
_MIN_MATCH_COUNT = 200
_RETRY_FACTOR = 4  # halves an interval's width, for as many steps as the trial runs take
_TASK_FIELDS = ("gamma", "team_reward", "episode_limit", "team", "others")  # --policy takes the run's


@dataclass(frozen=True)
class DiagnosisInput:
    """With a log and no env, `source` has only the spaces of `dataset`."""

    env: Env | None
    config: Config
    source: EnvSource
    dataset: Dataset | None = None
    agents: Agents | None = None


def diagnose(
    env: Env | None = None,
    *,
    env_args: dict[str, Any] | None = None,
    gamma: float | None = None,
    seed: int = 0,
    steps: int = DEFAULT_STEPS,
    workers: int | None = None,
    data: PathLike | None = None,
    policy: PathLike | None = None,
    trust_code: bool = False,
    plot: PathLike | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Is the env decomposable, and which mixer is sufficient? The keys are those of `diagnose --json`.

    `env` may be a name, a game or a factory. `data` is a logged .npz file, and `policy` a run directory.
    """
    config = validate_options(env, env_args or {}, gamma, seed, steps, workers, data, policy, plot)
    inputs = _open_run(env, config, policy, trust_code) if policy else _open_env(env, config)
    bar_format, is_hidden = "{l_bar}{bar}| {elapsed}<{remaining}", quiet or not sys.stderr.isatty()
    bar = tqdm(total=_STAGE_COUNT, bar_format=bar_format, leave=False, disable=is_hidden)

    def report_progress(label: str, fraction: float) -> None:
        bar.set_description(label, refresh=False)
        bar.update(min(fraction, _STAGE_COUNT - bar.n))

    with configure_torch(1), torch.enable_grad(), bar:
        if inputs.source.spec.n_agents == 1:
            additive = AdditivityResult([Share("one agent", 0.0, 0.0, 0.0)])
            coverage = "With one agent, every function is a sum over the agents."
            result = _make_result(
                inputs, additive, additive, coverage, Advice(MIXERS[0], MIXERS[0], "", []), ""
            )
        else:
            additivity = _measure_additivity(inputs, report_progress)
            result = _make_result(inputs, *additivity, *_run_trials(inputs, report_progress))
    if plot:
        from mafqi.diagnosis.figure import draw_diagnosis

        with replace_own_file(Path(plot).expanduser()) as temporary:
            draw_diagnosis(result).savefig(temporary, format=Path(plot).suffix[1:].lower())
    return result


def _open_run(env: Env | None, config: Config, path: PathLike, trust_code: bool) -> DiagnosisInput:
    run = Run.open(path)
    saved = SavedPolicy(run, trust_code, env)
    settings = {name: getattr(run.config, name) for name in (*_TASK_FIELDS, "env_args")}
    config = replace(config, env=config.env if env else run.config.env, **settings)
    return DiagnosisInput(env or config.env, config, saved.open_env(), agents=saved.policy.agents)


def _open_env(env: Env | None, config: Config) -> DiagnosisInput:
    dataset = None if config.data == "replay" else read_dataset(config.data)
    if env is None:
        return DiagnosisInput(None, config, open_log_source(config, Log(config.data)), dataset)
    source = open_env_source(env, config.env_args, config.gamma)
    if dataset is not None:
        convert_to_rollout(dataset, source.spec, with_state=False)  # rejects another env's data early
    return DiagnosisInput(env, config, source, dataset)


def _measure_additivity(
    inputs: DiagnosisInput, report_progress: ReportProgress
) -> tuple[AdditivityResult, AdditivityResult, str]:
    config, source, dataset = inputs.config, inputs.source, inputs.dataset
    rng, steps = np.random.default_rng([config.seed, 1]), config.steps or 0
    if source.game and dataset is None and inputs.agents is None:
        results = run_interchange_test(source.game, steps, rng)
        if results[0].needs_more_data or results[1].needs_more_data:
            results = run_interchange_test(source.game, _RETRY_FACTOR * steps, rng)
        report_progress("interchange test", 2)
        return results
    collect = partial(transitions.collect_transitions, source, config, inputs.agents, rng=rng)
    if dataset is None:
        dataset = collect(steps, report_progress=partial(report_progress, "collection"))
        policy = f"the trained policy, with {transitions.POLICY_EPSILON:.0%} random actions"
        origin = f"of {policy if inputs.agents else 'random play'}, half of them first steps"
    else:
        report_progress("data", 1)
        origin = f"from {config.data}"
    comparison = FitComparison(dataset, rng)
    report_progress("fits: reward", 0.1)
    reward = comparison.measure_reward()
    report_progress("fits: kernel", 0.45)
    kernel = comparison.measure_kernel()
    report_progress("fits: kernel", 0.45)
    coverage = (
        f"Fits to {len(dataset['rewards']):,} transitions {origin}, up to step "
        f"{compute_episode_steps(dataset).max() + 1:,} of an episode."
    )
    can_collect = inputs.dataset is None and transitions.compute_max_steps(source.spec) >= 2 * steps
    if can_collect and (reward.needs_more_data or kernel.needs_more_data):
        # New transitions alone, so that this test does not depend on the one that prompted it.
        dataset = collect(_RETRY_FACTOR * steps, report_progress=lambda _: report_progress("more data", 0))
        comparison = FitComparison(dataset, rng)
        reward = comparison.measure_reward() if reward.needs_more_data else reward
        kernel = comparison.measure_kernel() if kernel.needs_more_data else kernel
        coverage += f" An inconclusive test was repeated on {len(dataset['rewards']):,} new ones."
    return reward, kernel, f"{coverage} They do not cover states and rewards outside this data."


def _run_trials(inputs: DiagnosisInput, report_progress: ReportProgress) -> tuple[Advice, str]:
    source, dataset, steps = inputs.source, inputs.dataset, inputs.config.steps or 0
    config = make_trial_config(inputs.config, steps, source.game)
    gamma, budget = config.gamma or 0.0, f"for {steps:,} steps" if dataset is None else "on the logged data"
    basis = f"The trial runs were trained {budget} at gamma {gamma:g}, and evaluated by"
    if dataset is None or inputs.env is not None:
        num_envs = _GAME_NUM_ENVS if source.game else transitions.NUM_ENVS
        with transitions.open_vector_env(source, config, num_envs) as env:
            evaluator = MonteCarloEvaluator(env, config.episode_limit, gamma, steps // 3, config.seed)
            return compare_mixers(
                config, inputs.env, evaluator, report_progress
            ), f"{basis} playing episodes."
    critics = FittedQEvaluator(source.spec, dataset, gamma, config.seed)
    advice = compare_mixers(config, inputs.env, critics, report_progress)
    if critics.min_match_count < _MIN_MATCH_COUNT:
        doubt = "the log holds too few of the trial runs' joint actions to evaluate them"
        advice = Advice(MIXERS[0], MIXERS[0], doubt, advice.trials)
    return advice, f"{basis} critics fitted to that data. --env would evaluate them more reliably, by play."


def _make_result(
    inputs: DiagnosisInput,
    reward: AdditivityResult,
    kernel: AdditivityResult,
    coverage: str,
    advice: Advice,
    basis: str,
) -> dict[str, Any]:
    verdicts = reward.is_additive, kernel.is_additive
    return {
        "env": inputs.config.env or None,
        "agents": inputs.source.spec.names,
        "reward_additive": reward.is_additive,
        "transition_additive": kernel.is_additive,
        "decomposable": False if False in verdicts else None if None in verdicts else True,
        "recommended": advice.recommended,
        "recommendation_doubt": advice.doubt or None,
        "command": _format_command(inputs.config, advice.mixer),
        "tolerance": TOLERANCE,
        "covers": coverage,
        "reward": _serialize_additivity(reward),
        "transition": _serialize_additivity(kernel),
        "margin": MARGIN,
        "pilot_basis": basis,
        "pilots": [asdict(trial) for trial in advice.trials],
    }


def _serialize_additivity(result: AdditivityResult) -> dict[str, Any]:
    pairs = [{"agents": list(pair.agents), "share": pair.share} for pair in result.pairs]
    return asdict(result.deciding_part) | {"parts": [*map(asdict, result.parts)], "pairs": pairs}


def _format_command(config: Config, mixer: str) -> str:
    arguments = ["mafqi", "train", "--env", config.env or "ENV", "--algo", mixer]
    for key, value in config.env_args.items():
        is_literal = isinstance(value, str) and parse_value(value) == value
        arguments += ["--env-arg", f"{key}={value if is_literal else repr(value)}"]
    for name in (*_TASK_FIELDS, "data"):
        if (value := getattr(config, name)) != getattr(Config(), name):
            arguments += [f"--{name.replace('_', '-')}", str(value)]
    return shlex.join(arguments)
