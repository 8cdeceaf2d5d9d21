"""Games with a known Q*, their PettingZoo and Gymnasium envs, and scoring. The import registers them."""

from mafqi.envs.game import Game, PlantedGame, Structure
from mafqi.envs.games.decomp import Decomp
from mafqi.envs.games.entangled import Entangled
from mafqi.envs.games.independent import Independent
from mafqi.envs.games.matrix import Matrix
from mafqi.envs.games.monotonic import Monotonic
from mafqi.envs.games.nondecomp import Nondecomp
from mafqi.envs.games.nonmonotonic import Nonmonotonic
from mafqi.envs.games.two_state import TwoState
from mafqi.envs.games.two_step import TwoStep
from mafqi.envs.games.unstable import Unstable
from mafqi.envs.pettingzoo_env import GameEnv
from mafqi.envs.policy_adapters import from_dict_policy, from_sb3
from mafqi.envs.registry import get_parameters, make_game, register_game
from mafqi.envs.scoring import Score, score
from mafqi.envs.stats import compute_ci95

__all__ = [
    "GAMES",
    "LADDER",
    "Game",
    "GameEnv",
    "PlantedGame",
    "Score",
    "Structure",
    "compute_ci95",
    "from_dict_policy",
    "from_sb3",
    "get_parameters",
    "make_game",
    "register_game",
    "score",
]

_CONTINUOUS_GAMES: dict[str, type[Game]] = {
    "decomp-v0": Decomp,
    "independent-v0": Independent,
    "nondecomp-v0": Nondecomp,
    "unstable-v0": Unstable,
    "monotonic-v0": Monotonic,
    "nonmonotonic-v0": Nonmonotonic,
    "entangled-v0": Entangled,
}
LADDER = tuple(_CONTINUOUS_GAMES)
GAMES: dict[str, type[Game]] = {
    **_CONTINUOUS_GAMES,
    "two-step-v0": TwoStep,
    "matrix-v0": Matrix,
    "two-state-v0": TwoState,
}

for _id, _class in GAMES.items():
    register_game(_id, _class)
