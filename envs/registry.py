"""The registry of games by id, mirrored in the registries of PettingZoo and Gymnasium."""

import inspect
from collections.abc import Callable
from typing import Any

import gymnasium
import pettingzoo

from mafqi.envs.checks import format_briefly
from mafqi.envs.errors import InputError, make_unknown_error
from mafqi.envs.game import Game

_GAME_CLASSES: dict[str, type[Game]] = {}


def register_game(id: str, game_class: type[Game]) -> None:
    """Make a game available under `id` to `make_game`, `pettingzoo.make`, `gymnasium.make` and `make_vec`."""
    if not (isinstance(game_class, type) and issubclass(game_class, Game)):
        raise InputError(f"register_game takes a subclass of Game, not {format_briefly(game_class)}.")
    if inspect.isabstract(game_class):
        missing = ", ".join(sorted(game_class.__abstractmethods__))
        raise InputError(f"{game_class.__name__} must also define: {missing}.")
    # A notebook or a reloaded module may register a new class of the same name under the same id.
    if id in _GAME_CLASSES and _GAME_CLASSES[id].__qualname__ != game_class.__qualname__:
        raise InputError(f"The id {id!r} belongs to {_GAME_CLASSES[id].__name__}. Choose another id.")
    if id not in _GAME_CLASSES:
        pettingzoo.register("parallel", id, "mafqi.envs.pettingzoo_env:GameEnv", kwargs={"game": id})
        pettingzoo.register("aec", id, "mafqi.envs.pettingzoo_env:make_aec_env", kwargs={"game": id})
        gymnasium.register(
            id,
            entry_point="mafqi.envs.gymnasium_env:TeamEnv",
            vector_entry_point="mafqi.envs.gymnasium_env:TeamVectorEnv",
            kwargs={"game": id},
        )
    _GAME_CLASSES[id] = game_class


def make_game(id: str, /, **params: Any) -> Game:
    """Construct the game registered as `id`, with the parameters `params`."""
    if not isinstance(id, str) or id not in _GAME_CLASSES:
        raise make_unknown_error("game", id, _GAME_CLASSES)
    known_parameters = get_parameters(_GAME_CLASSES[id])
    for name in params:
        if name not in known_parameters:
            raise make_unknown_error(f"{id} parameter", name, known_parameters)
    constructor: Callable[..., Game] = _GAME_CLASSES[id]
    return constructor(**params)


def resolve_game(game: Game | str, /, **params: Any) -> Game:
    """Return `game` if it is a Game, and otherwise construct the game with that id."""
    if not isinstance(game, Game):
        return make_game(game, **params)
    if params:
        raise InputError(f"Cannot set {', '.join(params)} on an existing Game object. Pass the game's id.")
    return game


def find_game_id(game_class: type[Game]) -> str | None:
    """Return the first id under which `game_class` is registered."""
    return next((id for id, registered in _GAME_CLASSES.items() if registered is game_class), None)


def get_parameters(game_class: type) -> dict[str, Any]:
    """Return a game's parameters and their defaults, following `**params` through its base classes."""
    defaults: dict[str, Any] = {}
    for base in game_class.__mro__:
        if "__init__" not in vars(base):
            continue
        _, *arguments = inspect.signature(vars(base)["__init__"]).parameters.values()
        for argument in arguments:
            if argument.kind in (argument.KEYWORD_ONLY, argument.POSITIONAL_OR_KEYWORD):
                defaults.setdefault(argument.name, argument.default)
        if all(argument.kind is not argument.VAR_KEYWORD for argument in arguments):
            break
    return defaults
