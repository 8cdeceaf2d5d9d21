"""The settings that an algorithm's class supplies, and `--preset reference`."""

import pytest

import mafqi
from mafqi.agents.algorithms import ALGORITHMS, PQN
from mafqi.config.env_source import open_env_source
from mafqi.config.presets import apply_preset


def apply(algorithm_class, **settings):
    source = open_env_source("decomp-v0", {"max_cycles": 7})
    return apply_preset(mafqi.Config(**settings), algorithm_class, source)


def test_pymarl_counts_episodes_and_leaves_a_games_gamma():
    config = apply(mafqi.QMIX, preset="reference", steps=200_000)
    assert (config.collect_steps, config.batch_size, config.sequence_length) == (7, 32 * 7, 7)
    assert (config.buffer_size, config.exploration_fraction, config.gamma) == (5000 * 8, 0.25, None)
    assert (config.network, config.double_q, config.target_update_interval) == ("gru", True, 200)
    assert config.algo_args == {"reference": True}
    assert apply(mafqi.VDN, preset="reference").algo_args == {}


def test_given_settings_take_precedence():
    given = {"double_q": False, "max_grad_norm": 0.0, "batch_size": 5, "algo_args": {"reference": False}}
    config = apply(mafqi.QMIX, preset="reference", network_args={"previous_action": False}, **given)
    assert {name: getattr(config, name) for name in given} == given
    assert config.network_args == {"previous_action": False, "standardize": False}
    assert config.target_update_interval is None


def test_another_network_gets_none_of_the_presets_network_settings():
    config = apply(mafqi.VDN, preset="reference", network="mlp")
    assert (config.hidden_sizes, config.network_args, config.optimizer) == (None, {}, "rmsprop")
    assert (apply(PQN).layer_norm, apply(PQN, network="gru").layer_norm) == (True, None)


def test_a_users_class_supplies_both_kinds_of_settings():
    class Custom(mafqi.VDN):
        default_settings = {"td_lambda": 0.4, "learning_rate": 0.1}  # noqa: RUF012
        reference_settings = {"learning_rate": 0.2}  # noqa: RUF012

    assert apply(Custom) == mafqi.Config(td_lambda=0.4, learning_rate=0.1)
    assert apply(Custom, preset="reference") == mafqi.Config(
        preset="reference", td_lambda=0.4, learning_rate=0.2
    )
    assert apply(mafqi.VDN) == mafqi.Config()
    Custom.default_settings = {"td_lamda": 0.4}
    with pytest.raises(mafqi.InputError, match="td_lambda"):
        apply(Custom)


@pytest.mark.parametrize(("algorithm_class", "preset"), [(PQN, None), (mafqi.VDN, "reference")])
def test_uniform_data_is_an_input_error(algorithm_class, preset):
    with pytest.raises(mafqi.InputError, match="--data"):
        apply(algorithm_class, preset=preset, data="uniform")


@pytest.mark.parametrize("algo", [name for name in ALGORITHMS if name not in ("vdn", "iql")])
def test_a_reference_run_resumes_and_loads(algo):
    sizes = {"hidden_sizes": (8, 8), "n_envs": 2, "collect_steps": 8, "gradient_steps": 1, "sample_size": 16}
    run = mafqi.train("two-step-v0", algo, preset="reference", steps=8, quiet=True, **sizes)
    assert run.config.optimizer != "soap"
    assert mafqi.resume(run.path, steps=16, quiet=True).config.algo_args == run.config.algo_args
    assert mafqi.evaluate(run.path, episodes=2)["return_mean"] in (0, 1, 7, 8)
