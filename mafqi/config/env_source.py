"""From what the user names as ENV to its spec, and to vector envs of any size."""

import contextlib
import difflib
import importlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import gymnasium
import pettingzoo
from pettingzoo.env_registry.exceptions import PettingZooRegistryError

from mafqi.agents.adapters.env_batch import EnvBatch
from mafqi.agents.adapters.factories import call_factory, make_parallel_env
from mafqi.agents.adapters.images import downscale_space
from mafqi.agents.adapters.parallel_env import convert_to_parallel, read_spec
from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.agents.adapters.teams import OpposedRewardMonitor, OthersFactory, TeamEnv, TeamSelection
from mafqi.config import usercode
from mafqi.envs import Game, GameEnv, make_game
from mafqi.envs.errors import InputError, make_unknown_error

if TYPE_CHECKING:
    import torch

    from mafqi.agents.adapters.batched_env import BatchedSource
    from mafqi.agents.adapters.vector_env import VectorEnv
    from mafqi.agents.data.statistics import EnvStatistics

Env = str | Game | Callable[..., Any]


@dataclass(frozen=True)
class EnvSource:
    """Exactly one of `game`, `make_env`, `batched_source` and `logged_statistics` is set."""

    spec: TeamSpec
    game: Game | None = None
    notes: list[str] = field(default_factory=list)  # lines for the start-up text
    make_env: Callable[..., Any] | None = None  # returns a parallel env, and takes `render`
    batched_source: "BatchedSource | None" = None
    selection: TeamSelection | None = None
    logged_statistics: "EnvStatistics | None" = None  # with a log and no env

    @property
    def has_env(self) -> bool:
        return self.logged_statistics is None

    @property
    def is_batched(self) -> bool:
        return self.make_env is None

    @cached_property
    def _reward_monitor(self) -> OpposedRewardMonitor:
        """Shared by all the vector envs, so that a run gets one warning."""
        return OpposedRewardMonitor(self.spec.names)

    def downscale_images(self) -> "EnvSource":
        """This source with its very large images downscaled as they arrive. Batched envs keep theirs."""
        if self.is_batched:
            return self
        observation_spaces = [downscale_space(space) for space in self.spec.observation_spaces]
        spec = replace(
            self.spec,
            observation_spaces=observation_spaces,
            state_space=downscale_space(self.spec.state_space),
        )
        return replace(self, spec=spec)

    def measure_statistics(self, num_envs: int = 1) -> "EnvStatistics":
        """A batched env plays in `num_envs` envs, because another size would have to compile again."""
        from mafqi.agents.data.statistics import measure_env  # imports torch

        return self.logged_statistics or measure_env(self.make_vector_env(num_envs if self.is_batched else 1))

    def make_vector_env(
        self,
        num_envs: int,
        *,
        with_state: bool = False,
        team_reward: str = "sum",
        workers: int | None = 0,
        device: "str | torch.device" = "cpu",
        render: bool = False,
    ) -> "VectorEnv":
        """`workers=None` starts as many worker processes as save time. Batched envs use none."""
        # Imported here, because they import torch.
        from mafqi.agents.adapters.batched_env import BatchedVectorEnv
        from mafqi.agents.adapters.game import GameVectorEnv
        from mafqi.agents.adapters.pettingzoo_env import make_pettingzoo_vector_env

        options: dict[str, Any] = {"with_state": with_state, "team_reward": team_reward, "device": device}
        options["monitor"] = None if self.selection else self._reward_monitor
        if self.make_env is not None:
            make_env, workers = partial(self.make_env, render=render), 0 if render else workers
            return make_pettingzoo_vector_env(make_env, self.spec, num_envs, workers, **options)
        if self.batched_source is not None:
            return BatchedVectorEnv(self.batched_source, self.selection, num_envs, **options)
        assert self.game is not None
        return GameVectorEnv(self.game, num_envs, with_state, device)


def open_env_source(
    env: Env,
    env_args: dict[str, Any],
    gamma: float | None = None,
    *,
    team: str | None = None,
    others: OthersFactory | None = None,
) -> EnvSource:
    """Create and reset the env once. Raises InputError if the learner does not support it.

    `team` is a glob over the agents' names. `others` plays the remaining agents, by default at random.
    """
    if others is not None and not team:
        raise InputError("--others plays the agents that --team leaves out. Give --team too.")
    selection = TeamSelection(team, others) if team else None
    if isinstance(env, str):
        env = env.removeprefix("mafqi:")
        library, _, name = env.partition(":")
        if library in usercode.BATCHED_LIBRARIES and name:
            return _open_batched(library, name, env_args, selection)
        if ":" not in env or env.endswith(".py"):
            return _open_game(_make_suite_game(env, env_args, gamma), gamma, selection)
    if isinstance(env, Game):
        if env_args:
            raise InputError("env_args cannot change a game that is already made. Pass them to make_game.")
        return _open_game(env, gamma, selection)
    if not (isinstance(env, str) or callable(env)):
        raise InputError("Several instances of the env are needed. Pass a function that makes it.")
    factory = _find_factory(env) if isinstance(env, str) else env
    instance = call_factory(factory, env_args)
    if isinstance(instance, Game) or type(instance) is GameEnv:  # a wrapper or subclass may change the game
        return _open_game(instance if isinstance(instance, Game) else instance.game, gamma, selection)
    with contextlib.closing(convert_to_parallel(instance)) as parallel_env:
        spec, notes = read_spec(TeamEnv(parallel_env, selection) if selection else parallel_env)
    make_env = partial(make_parallel_env, factory, env_args, selection)
    with contextlib.closing(EnvBatch(make_env, spec, 1, True, "sum")) as batch:
        if getattr(batch.envs[0], "unwrapped", batch.envs[0]) is getattr(instance, "unwrapped", instance):
            raise InputError("The factory returns the same env every time. Make a new one in each call.")
        batch.reset({0: 0})  # validates the observations, masks and state
    return EnvSource(spec, notes=notes, make_env=make_env, selection=selection)


def _open_batched(
    library: str, name: str, env_args: dict[str, Any], selection: TeamSelection | None
) -> EnvSource:
    from mafqi.agents.adapters.batched_env import select_team

    source = importlib.import_module(f"mafqi.agents.adapters.{library}_env").open_source(name, env_args)
    spec = select_team(source.spec, selection)
    return EnvSource(spec, notes=source.notes, batched_source=source, selection=selection)


def _make_suite_game(name: str, env_args: dict[str, Any], gamma: float | None) -> Game:
    if not name:
        raise InputError("Name an env with --env, such as --env decomp-v0. `mafqi list` shows the games.")
    if name.endswith(".py") or "/" in name or name.startswith(("Foraging", "rware")):
        example = f"{name}:make_env" if name.endswith(".py") else f"MODULE:{name}, where MODULE registers it"
        raise InputError(f"Unknown env {name!r}. Write it as {example}.")
    return make_game(name, **({} if gamma is None else {"gamma": gamma}) | env_args)


def _open_game(game: Game, gamma: float | None, selection: TeamSelection | None) -> EnvSource:
    if selection:
        raise InputError("A game's Q* is that of all its agents as one team. Remove --team.")
    if gamma not in (None, game.gamma):
        raise InputError(
            f"gamma is {gamma}, but the game was made with {game.gamma}, and its Q* depends on that. "
            "Give --gamma and --env-arg gamma the same value."
        )
    return EnvSource(TeamSpec.from_game(game), game)


def _find_factory(reference: str) -> Callable[..., Any]:
    module_name, _, name = reference.rpartition(":")
    module = usercode.import_module(module_name)
    if not usercode.is_registry_id(name) and callable(found := getattr(module, name, None)):
        return found  # type: ignore[no-any-return]
    if name in gymnasium.registry and name not in pettingzoo.parallel_registry:
        # The checker knows only single agents, and would warn about the list of rewards.
        return partial(gymnasium.make, name, disable_env_checker=True)
    for api in ("parallel", "aec"):  # an AEC env is made only so that the error can name its agent and space
        with contextlib.suppress(PettingZooRegistryError):
            return partial(pettingzoo.make, api, pettingzoo.spec(api, name).id)
    # lbforaging alone registers thousands of ids, so only the closest are listed.
    ids = difflib.get_close_matches(name, [*pettingzoo.parallel_registry, *gymnasium.registry], 3, 0.5)
    factories = [] if usercode.is_registry_id(name) else usercode.list_definitions(module)
    if not (options := factories + ids):
        raise InputError(f"{module_name} neither defines nor registers {name!r}. Name a factory or an id.")
    raise make_unknown_error(f"env in {module_name}:", name, options)
