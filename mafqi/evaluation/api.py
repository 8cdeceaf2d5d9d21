"""`mafqi.evaluate`: greedy play, scored against the exact answer where there is one."""

import contextlib
import math
import sys
from pathlib import Path
from typing import Any

from mafqi.agents.adapters.vector_env import VectorEnv
from mafqi.agents.data.actor import Rollout
from mafqi.agents.data.conversion import convert_to_dataset
from mafqi.agents.data.dataset import write_dataset
from mafqi.agents.policy import Policy
from mafqi.agents.runtime import configure_torch
from mafqi.config import Config, usercode
from mafqi.config.env_source import Env, EnvSource
from mafqi.envs.checks import validate_integer, validate_real
from mafqi.envs.errors import InputError
from mafqi.evaluation.animation import render_episode
from mafqi.evaluation.episodes import play_episodes, score_policy, summarize_episodes
from mafqi.evaluation.loading import SavedPolicy, Which
from mafqi.runs import files
from mafqi.runs.directory import Evaluation, Run
from mafqi.runs.files import PathLike

_MAX_ENVS = 256
_DEFAULT_STEP_BUDGET = 200_000
_SUFFIXES = {"gif": (".gif",), "plot": (".png", ".pdf", ".svg", ".jpg"), "save-data": (".npz",)}


def evaluate(
    path: PathLike,
    *,
    which: Which = "final",
    episodes: int | None = None,
    seed: int = 0,
    gif: PathLike | None = None,
    plot: PathLike | None = None,
    save_data: PathLike | None = None,
    epsilon: float = 0.0,
    trust_code: bool = False,
    env: Env | None = None,
    algo: str | type | None = None,
    network: str | type | None = None,
    env_args: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Score a run on fresh episodes: 1,000 in a game, else up to 100. Returns `evaluate --json`'s object."""
    run = Run.open(path)
    saved = SavedPolicy(run, trust_code, env, algo, network, env_args, which)
    history = run.history()
    if history and not (saved.has_env or episodes or gif or plot or save_data or env_args):
        names = ("td_error", "action_agreement", "estimated_value", "estimated_value_ci95")
        scores = _replace_non_finite({name: history[-1].get(name, math.nan) for name in names})
        return {"env": run.config.data, "algo": run.config.algo, "env_steps": history[-1]["step"], **scores}
    source, policy, config = saved.open_env(), saved.policy, run.config
    count = validate_integer(
        "episodes", _get_default_count(run, source) if episodes is None else episodes, 1, 10**6
    )
    seed, epsilon = validate_integer("seed", seed, 0), validate_real("epsilon", epsilon, 0, 1)
    outputs = _validate_outputs(source, {"gif": gif, "plot": plot, "save-data": save_data}, epsilon)
    with configure_torch(config.threads):
        if "gif" in outputs:  # first, since it is the likeliest to fail
            from mafqi.figures import save_gif

            frames = render_episode(source, policy.agents, seed, config.episode_limit)
            with files.replace_own_file(outputs["gif"]) as temporary:
                save_gif(frames, temporary)
        scores = (
            score_policy(policy, count, seed)
            if source.game
            else _compare_with_random(source, config, policy, count, seed)
        )
        if "save-data" in outputs:
            _save_data(source, config, policy, count, seed, epsilon, outputs["save-data"])
        if "plot" in outputs:
            from mafqi.figures import comparison

            figure = comparison(policy.game, policy.batched(remember=False), policy.q_total)
            with files.replace_own_file(outputs["plot"]) as temporary:
                figure.savefig(temporary, format=outputs["plot"].suffix[1:].lower())
    result: dict[str, Any] = {"env": config.env if env is None else usercode.get_reference(env)}
    result |= {"algo": config.algo, "env_steps": saved.steps, "team_reward": config.team_reward}
    info = {name.removeprefix("info/"): scores.pop(name) for name in list(scores) if name.startswith("info/")}
    return result | _replace_non_finite(scores) | {"info": info}


def _replace_non_finite(scores: Evaluation) -> dict[str, Any]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in scores.items()}


def _get_default_count(run: Run, source: EnvSource) -> int:
    """Fewer than 100 episodes where the run's last evaluation shows that they are very long."""
    if source.game:
        return 1000
    last = (run.history() or [{}])[-1]
    length = run.config.episode_limit if last.get("cut_episodes", 0) > 0 else last.get("length_mean", 1)
    return max(1, min(100, int(_DEFAULT_STEP_BUDGET / length)))


def _open_env(
    source: EnvSource, config: Config, count: int, with_state: bool
) -> contextlib.closing[VectorEnv]:
    num_envs = min(count, _MAX_ENVS, _MAX_ENVS if source.is_batched else config.n_envs or 1)
    env = source.make_vector_env(num_envs, with_state=with_state, team_reward=config.team_reward or "sum")
    return contextlib.closing(env)


def _compare_with_random(
    source: EnvSource, config: Config, policy: Policy, count: int, seed: int
) -> Evaluation:
    with _open_env(source, config, count, with_state=False) as env:
        greedy, random = (
            summarize_episodes(play_episodes(env, agents, count, config.episode_limit, seed))
            for agents in (policy.agents, None)
        )
    if cut_count := greedy.get("cut_episodes"):
        print(
            f"warning: {cut_count} of {count} episodes were cut at the run's --episode-limit of "
            f"{config.episode_limit:,} steps, so their returns are partial.",
            file=sys.stderr,
        )
    return greedy | {"random_return": random["return_mean"], "random_return_ci95": random["return_ci95"]}


def _save_data(
    source: EnvSource, config: Config, policy: Policy, count: int, seed: int, epsilon: float, path: Path
) -> None:
    rollouts: list[Rollout] = []
    limit = source.game.max_cycles if source.game else config.episode_limit
    with _open_env(source, config, count, with_state=source.spec.state_size > 0) as env:
        play_episodes(env, policy.agents, count, limit, seed, epsilon, rollouts)
    with files.translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with files.replace_atomically(path) as temporary:
        write_dataset(temporary, convert_to_dataset(rollouts, source.spec), source.spec)


def _validate_outputs(
    source: EnvSource, given: dict[str, PathLike | None], epsilon: float
) -> dict[str, Path]:
    paths = {flag: Path(path).expanduser() for flag, path in given.items() if path}
    if "plot" in paths and not source.game:
        raise InputError("--plot compares with the optimum, which only a game knows. Use --gif in this env.")
    if epsilon and "save-data" not in paths:
        raise InputError("--epsilon applies to the episodes of --save-data. Add that, or drop --epsilon.")
    for flag, path in paths.items():
        if path.suffix.lower() not in _SUFFIXES[flag]:
            raise InputError(f"--{flag} {path}: the name must end in {' or '.join(_SUFFIXES[flag])}.")
        if flag == "save-data" and path.exists():
            raise InputError(f"{path} exists, and logged data is never overwritten. Choose another name.")
        files.check_replaceable(path)
    return paths
