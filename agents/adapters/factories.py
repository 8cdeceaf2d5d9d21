"""Calling a user's env factory, in this process or in a worker."""

import contextlib
import copy
import inspect
from collections.abc import Callable
from typing import Any

from pettingzoo.env_registry.exceptions import FailedToImport

from mafqi.agents.adapters.parallel_env import convert_to_parallel
from mafqi.agents.adapters.teams import TeamEnv, TeamSelection
from mafqi.envs.errors import InputError, make_unknown_error


def make_parallel_env(
    factory: Callable[..., Any],
    env_args: dict[str, Any],
    selection: TeamSelection | None,
    render: bool = False,
) -> Any:
    if render:
        with contextlib.suppress(InputError):  # a factory that takes no render_mode may render without it
            return make_parallel_env(factory, env_args | {"render_mode": "rgb_array"}, selection)
    env = convert_to_parallel(call_factory(factory, env_args))
    return TeamEnv(env, selection) if selection else env


def call_factory(factory: Callable[..., Any], env_args: dict[str, Any]) -> Any:
    try:
        return factory(**copy.deepcopy(env_args))  # an env may mutate its arguments
    except FailedToImport as error:
        raise InputError(f"{error} The cause: {error.__cause__}.") from None
    except TypeError as error:
        _validate_arguments(factory, env_args, error)
        raise


def _validate_arguments(factory: Callable[..., Any], env_args: dict[str, Any], error: TypeError) -> None:
    """Raise InputError if `env_args` caused `error`, and not a bug in the env's own code."""
    signature = inspect.signature(factory)
    for name in env_args:
        if f"unexpected keyword argument '{name}'" in str(error):
            parameters = signature.parameters
            if parameters and not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
                raise make_unknown_error("env parameter", name, parameters) from None
            raise InputError(f"The env has no parameter {name!r}. See its docs for those it has.") from None
    try:
        signature.bind(**env_args)
    except TypeError as bind_error:
        raise InputError(f"The env factory is {bind_error}. Give it with --env-arg KEY=VALUE.") from None
