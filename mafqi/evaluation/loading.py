"""A run's policy and env, rebuilt from its directory. Code that the run names is executed only if trusted."""

import math
import sys
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

from torch import nn

from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.agents.algorithms import ALGORITHMS, Algorithm
from mafqi.agents.networks import NETWORKS
from mafqi.agents.networks.agents import Agents
from mafqi.agents.policy import Policy
from mafqi.config import Config, usercode
from mafqi.config.env_source import Env, EnvSource, open_env_source
from mafqi.config.models import find_algorithm, find_network, make_agents, make_algorithm
from mafqi.envs.errors import InputError, make_unknown_error
from mafqi.runs import directory, files
from mafqi.runs.directory import Run
from mafqi.runs.files import PathLike
from mafqi.runs.fingerprint import digest_object
from mafqi.runs.tensor_migration import migrate_agents, migrate_algorithm
from mafqi.runs.tensors import read_tensors, select_prefix

Which = Literal["final", "best"]


def load(
    path: PathLike,
    *,
    which: Which = "final",
    trust_code: bool = False,
    env: Env | None = None,
    algo: str | type | None = None,
    network: str | type | None = None,
) -> Policy:
    """A run's final policy or its best evaluated one, on the CPU.

    Acting needs the network, values also need the algorithm, and `q_total` the game. Where those are your
    own code, set `trust_code`, or pass them as `network`, `algo` and `env`.
    """
    return SavedPolicy(Run.open(path), trust_code, env, algo, network, which=which).policy


class SavedPolicy:
    """A run's weights and, on demand, its policy and its env."""

    def __init__(
        self,
        run: Run,
        trust_code: bool,
        env: Env | None = None,
        algo: str | type | None = None,
        network: str | type | None = None,
        env_args: dict[str, Any] | None = None,
        which: Which = "final",
    ) -> None:
        self.run, self.trust_code, self.env_args = run, trust_code, env_args or {}
        self._given = {"env": env, "algo": algo, "network": network}
        for name, given, built_in, find in (
            ("algo", algo, ALGORITHMS, find_algorithm),
            ("network", network, NETWORKS, find_network),
        ):
            saved = getattr(run.config, name)
            if given and saved in built_in and find(given) is not built_in[saved]:
                raise InputError(f"{run.path} was trained with {saved}, which cannot change. Drop --{name}.")
        self._path = _get_policy_path(run, which)
        mapped_tensors, header = read_tensors(self._path)
        self.tensors = {name: tensor.clone() for name, tensor in mapped_tensors.items()}
        with files.translate_read_errors(self._path):
            self.steps, self.format_version = int(header["steps"]), header["format_version"]

    def __getstate__(self) -> dict[str, Any]:
        """The network's class may come from a file, which pickle cannot import, so it is found again."""
        return {k: v for k, v in vars(self).items() if k not in ("policy", "_network_class", "_source")}

    def __deepcopy__(self, memo: dict[int, Any]) -> "SavedPolicy":
        return self  # it never changes

    @cached_property
    def policy(self) -> Policy:
        return _LoadedPolicy(self)

    @property
    def has_env(self) -> bool:
        """False for a run that was trained from a log alone, unless an env is given."""
        return bool(self._given["env"] or self.run.config.env)

    def open_env(self) -> EnvSource:
        return self._source

    def load_agents(self) -> Agents:
        run = self.run
        agents = make_agents(
            run.config, get_spec(run), self._network_class, run.info.q_max or math.inf, seed=0
        )
        with files.translate_read_errors(self._path, RuntimeError):
            is_old = self.format_version == 1
            tensors = (
                migrate_agents(self.tensors, agents) if is_old else select_prefix("agents.", self.tensors)
            )
            agents.load_state_dict(tensors)
        return agents

    def load_algorithm(self, agents: Agents) -> Algorithm:
        algorithm = make_algorithm(self.run.config, agents, find_algorithm(self._find_code("algo")), seed=0)
        with files.translate_read_errors(self._path, RuntimeError):
            is_old = self.format_version == 1
            algorithm.load_state_dict(migrate_algorithm(self.tensors, algorithm) if is_old else self.tensors)
        return algorithm

    @cached_property
    def _network_class(self) -> type[nn.Module]:
        return find_network(self._find_code("network"))

    @cached_property
    def _source(self) -> EnvSource:
        if not self.has_env:
            raise InputError(f"{self.run.path} was trained from a log without an env. Give one with --env.")
        config = self.run.config
        changed = Config.of(config.to_dict() | {"env_args": config.env_args | self.env_args})
        source = open_run_env(changed, self._find_code("env"), self.trust_code)
        check_spec(self.run, source.spec)
        return source

    def _find_code(self, name: str) -> Any:
        return self._given[name] or find_code(self.run, name, self.trust_code)


class _LoadedPolicy(Policy):
    """Copies and pickles hold the saved weights, so that they too load the user's code only on demand."""

    def __init__(self, saved: SavedPolicy) -> None:
        agents, self._saved = saved.load_agents(), saved
        super().__init__(
            agents,
            partial(saved.load_algorithm, agents),
            lambda: saved.open_env().game if saved.has_env else None,
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _LoadedPolicy, (self._saved,), {"_hidden_state": self._hidden_state}


def _get_policy_path(run: Run, which: Which) -> Path:
    if which not in ("final", "best"):
        raise make_unknown_error("policy", str(which), ("final", "best"))
    if which == "best" and run.info.best_step is None:
        raise InputError(
            f"{run.path} has no best policy, because it has played no evaluation episodes or an earlier "
            "version of mafqi wrote it. Use the final policy."
        )
    return run.path / (directory.BEST_POLICY if which == "best" else directory.POLICY)


def find_code(run: Run, name: str, trust_code: bool) -> Any:
    """The run's reference for the setting `name` if it may be followed, or the object that it stands for.

    A class or function of a notebook or script is found by its name there, if it is trusted and unchanged.
    """
    reference = require_trust(getattr(run.config, name) or "", trust_code)
    if trust_code and usercode.is_python_object(reference):
        candidate = getattr(sys.modules["__main__"], usercode.get_short_name(reference), None)
        digests = run.info.fingerprint.get(f"{name} object", ""), digest_object(candidate)
        if len({digest.partition("+")[0] for digest in digests}) == 1:
            return candidate
    return reference


def open_run_env(config: Config, env: Env | None = None, trust_code: bool = True) -> EnvSource:
    """The env that `config` describes, with the players outside its team. `env` replaces `config.env`."""
    others = _load_others(config, trust_code)
    source = open_env_source(
        config.env if env is None else env, config.env_args, config.gamma, team=config.team, others=others
    )
    return source.downscale_images() if config.downscale_images else source


def require_trust(reference: str, trust_code: bool) -> str:
    """A reference that was read from a run directory, if it may be followed."""
    if usercode.is_user_code(reference) and not (trust_code or usercode.is_python_object(reference)):
        raise InputError(
            f"This run needs the code in {reference!r}. If you trust it, pass --trust-code "
            "(trust_code=True in Python)."
        )
    return reference


def get_spec(run: Run) -> TeamSpec:
    with files.translate_read_errors(run.path / directory.INFO):
        return TeamSpec.from_dict(run.info.team)


def check_spec(run: Run, found: TeamSpec) -> None:
    saved = get_spec(run)
    if saved.has_same_agents(found):
        return
    # Without an env, the names and spaces were inferred from a log, so only their sizes can be compared.
    names = ("names", "action_spaces", "observation_spaces")
    for name in names if run.config.env else ("n_agents", "observation_size", "n_actions"):
        if getattr(saved, name) != getattr(found, name):
            raise InputError(
                f"The env has {name} {getattr(found, name)!s:.300}, but {run.path} was trained with "
                f"{getattr(saved, name)!s:.300}. Give the env that it was trained on."
            )


def _load_others(config: Config, trust_code: bool) -> Callable[[], Callable[[Any, Any], Any]] | None:
    """A factory of the function that plays one episode of the other agents, or None for random play."""
    if config.others == "random":
        return None
    if not config.team:
        raise InputError("--others plays the agents outside --team. Add --team, or drop --others.")
    if "others" in config.get_code_references():
        function = usercode.load_object(require_trust(config.others, trust_code))
        return lambda: function
    agents = load(config.others, trust_code=trust_code).agents
    return lambda: Policy(agents).act
