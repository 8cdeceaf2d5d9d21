"""Reports on runs from `train`, which have no job record."""

from functools import partial
from pathlib import Path

from report_support import list_cells

import mafqi

MIXER = Path(__file__).parents[2] / "examples" / "my_mixer.py"


def train_briefly(name, env="matrix-v0", algo="vdn", **settings):
    short = {"steps": 40, "gradient_steps": 1, "eval_episodes": 2, "eval_every": 40, "quiet": True}
    mafqi.train(env, algo, run_dir=f"runs/{name}", **short | settings)


def test_games_and_factories_share_a_cell_only_if_they_are_equal():
    for index, (reward, seed) in enumerate([(1, 0), (2, 0), (2, 1)]):
        factory = partial(mafqi.make_game, "matrix-v0", payoff=[[reward, 0], [0, 0]])
        train_briefly(f"game{index}", factory(), seed=seed)
        train_briefly(f"factory{index}", factory, seed=seed)
    assert sorted(count for *_, count in list_cells()) == [1, 1, 2, 2]


def test_an_edited_mixer_gets_its_own_column():
    for name in ("old", "new"):
        Path("mine.py").write_text(f"{MIXER.read_text()}# {name}\n")
        train_briefly(name, algo="mine.py:MyMixer")
    assert len({column for _, column, _ in list_cells()}) == 2


def test_algorithms_on_default_settings_get_plain_labels():
    for algo in ("vdn", "qmix"):
        train_briefly(algo, algo=algo)
    assert list_cells() == [("matrix-v0", "vdn", 1), ("matrix-v0", "qmix", 1)]
