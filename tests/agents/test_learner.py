"""The gradient step, and independence from torch's global settings."""

import contextlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny_envs as tiny
import torch
from gymnasium.spaces import Discrete
from learner_tools import make_generator
from run_tools import SHORT_RUN_CONFIG, SMALL_GAME, read_tensors, train_short
from tiny_envs import EXAMPLES

import mafqi
from mafqi.agents.data.actor import Actor
from mafqi.agents.data.batch import map_tensors
from mafqi.agents.learner import Learner
from mafqi.training.session import Session

ALGOS = ["vdn", "iql", "qmix", "qplex", f"{EXAMPLES}/my_algorithm.py:MyAlgorithm"]


def make_learner(env, **settings):
    """A learner after one iteration."""
    session = Session(mafqi.Config(**SHORT_RUN_CONFIG | {"workers": 0} | settings), env=env)
    with session.activate():
        session.iterate()
    return session.learner


@pytest.mark.parametrize(
    "settings",
    [
        *({"algo": algo} for algo in ALGOS),
        {"network": "gru"},
        {"network": "two-layer"},
        {"algo": "qmix", "share": False, "double_q": True, "td_lambda": 0.5},
    ],
    ids=lambda settings: Path(" ".join(map(str, settings.values()))).name,
)
def test_a_gradient_step_reads_nothing_back_from_the_device(settings):
    """Tensors on the meta device have no values, so any read, or shape that depends on one, raises."""
    learner = make_learner(tiny.DynamicAgents, optimizer="adam", **settings)
    batch = learner.sample(make_generator())
    batch, targets = (map_tensors(lambda x: x.to("meta"), x) for x in (batch, learner.compute_targets(batch)))
    learner.algorithm.to("meta").train()
    learner.optimizer = torch.optim.AdamW(learner.algorithm.parameters())  # the fused kernel has no meta form
    metrics = learner.train_step(batch, targets, torch.arange(2, device="meta"))
    assert "loss" in metrics
    assert all(value.is_meta and value.shape == () for value in metrics.values())


@pytest.mark.parametrize("algo", ALGOS[:4])
@pytest.mark.parametrize("settings", [{"share": False}, {"share": True, "network": "gru"}], ids=str)
def test_every_parameter_gets_a_gradient(algo, settings):
    learner = make_learner("decomp-v0", algo=algo, env_args=SMALL_GAME, **settings)
    assert not [name for name, parameter in learner.algorithm.named_parameters() if not parameter.grad.any()]


def test_a_fit_uses_each_sampled_transition_equally_often():
    learner, rewards = make_learner("decomp-v0", td_lambda=0), []
    config = replace(learner.config, sample_size=12, batch_size=4, gradient_steps=6)
    learner = Learner(learner.algorithm, learner.collector, learner.buffer, config)
    compute_loss = learner.algorithm.compute_loss
    learner.algorithm.compute_loss = lambda batch, y: rewards.append(batch.reward) or compute_loss(batch, y)
    batch = learner.sample(make_generator())
    learner.fit(batch, learner.compute_targets(batch), 1.0, make_generator())
    assert [tuple(reward.shape) for reward in rewards] == [(4, 1)] * 6
    assert sorted(torch.cat(rewards).tolist()) == sorted(2 * batch.reward.tolist())


def test_without_replay_an_iteration_samples_only_its_own_steps():
    class Counter(tiny.ConstantReward):
        total_steps = 0

        def step(self, actions):
            self.total_steps += 1
            return super().step(actions)

        def compute_reward(self, agent, action):
            return self.total_steps / 2

    config = mafqi.Config(steps=21, collect_steps=7, n_envs=1, replay=False, td_lambda=0, workers=0)
    session = Session(config, env=Counter)
    for index, _ in enumerate(session):
        batch = session.learner.sample(make_generator())
        assert set(batch.reward[batch.valid_mask].tolist()) == {*range(7 * index + 1, 7 * index + 8)}


def test_the_target_network_is_copied_at_its_interval():
    settings = {"steps": 140, "collect_steps": 20, "double_q": True, "target_update_interval": 3}
    session = Session(mafqi.Config(env="decomp-v0", gradient_steps=2, **settings))
    network = session.learner.algorithm.target_network
    checksums = [sum(parameter.sum() for parameter in network.parameters()).item() for _ in session]
    assert [checksums.index(checksum) for checksum in checksums] == [0, 0, 0, 3, 3, 3, 6]


def test_an_iteration_reports_the_values_and_the_actions_taken():
    env = tiny.make_variant(
        get_info=lambda self, agent: {"action_mask": np.int8([agent == "a", agent == "b"])}
    )
    *_, last = Session(
        mafqi.Config(steps=1200, collect_steps=20, gamma=0.5, workers=0, gradient_steps=2), env=env
    )
    assert last.action_counts.tolist() == [[20, 0], [0, 20]]
    assert [last.metrics["q_mean"], last.metrics["target_mean"]] == pytest.approx([2, 2], abs=0.05)


@pytest.mark.parametrize("algo", ["vdn", "iql"])
def test_advantage_learning_widens_the_gap_and_keeps_the_greedy_value(algo):
    env = tiny.make_variant(length=1, terminates=True, compute_reward=lambda self, agent, action: action / 2)
    settings = {"steps": 1200, "collect_steps": 40, "batch_size": 64, "weight_decay": 0, "workers": 0}
    session = Session(mafqi.Config(algo=algo, advantage_weight=0.5, exploration_final_eps=1, **settings), env)
    list(session)
    observations = {"a": tiny.ONE, "b": tiny.ONE}
    best, worst = (session.policy.value(observations, actions=dict.fromkeys("ab", x)) for x in (1, 0))
    # IQL's agents each expect a random teammate. A gap of g becomes g / (1 - 0.5).
    assert (best, worst) == pytest.approx({"vdn": (1, -1), "iql": (0.75, -0.25)}[algo], abs=0.08)


@pytest.mark.parametrize("share", [True, False])
def test_a_network_gets_the_same_previous_action_in_play_and_in_training(share):
    class EchoPreviousAction(torch.nn.Module):
        hidden_size = 1

        def __init__(self, observation_space, n_actions):
            super().__init__()
            self.unused = torch.nn.Parameter(torch.zeros(1))

        def forward(self, observations, hidden_state, previous_action):
            return previous_action.roll(1, -1) + 0 * self.unused, hidden_state

    env = tiny.make_variant(agent_action_space=Discrete(3))
    settings = {"steps": 400, "collect_steps": 200, "n_envs": 2, "exploration_final_eps": 0, "workers": 0}
    session = Session(
        mafqi.Config(share=share, gradient_steps=1, **settings), env, network=EchoPreviousAction
    )
    list(session)
    assert [session.policy.act({"a": tiny.ONE, "b": tiny.ONE})["b"] for _ in range(4)] == [0, 1, 2, 0]
    batch = session.learner.sample(make_generator())
    assert (batch.inputs.previous_actions[:, 0] == -1).all()
    assert batch.inputs.previous_actions[:, 1:].equal(batch.actions[:, :-1])
    assert batch.next_inputs.previous_actions.equal(batch.actions)
    # With exploration, the greedy action follows the action that was taken.
    actor = Actor(session.make_env(50, with_state=False), 100)
    actions = actor.run(session.policy.agents, 1, 1.0, make_generator()).rows.actions[:, -1]
    following = actor.run(session.policy.agents, 1, 0.0, make_generator()).rows.actions[:, -1]
    assert following.equal((actions + 1) % 3)


def test_sending_the_weights_to_another_process_changes_nothing():
    sent, unsent = (Session(mafqi.Config(env="decomp-v0", **SHORT_RUN_CONFIG)) for _ in range(2))
    losses = []
    for iteration in sent:
        losses.append(iteration.metrics["loss"])
        sent.policy.agents.share_memory()  # as multiprocessing does
    assert losses == [iteration.metrics["loss"] for iteration in unsent]


@contextlib.contextmanager
def use_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("context", [use_float64, torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("env", ["decomp-v0", tiny.CopyBit], ids=["game", "outside"])
def test_the_callers_torch_settings_change_nothing(context, env):
    def run_commands(directory):
        train_short(directory, env, algo="qplex", network="gru", steps=80, workers=0)
        mafqi.resume(directory, steps=120, trust_code=True, quiet=True)
        policy = mafqi.load(directory)
        space = policy.spec.observation_spaces[0]
        observations = dict.fromkeys(policy.spec.names, space.low + 0.5)
        value = policy.value(observations, state=np.zeros(policy.spec.state_size))
        scores = mafqi.evaluate(directory, episodes=2, trust_code=True)
        return read_tensors(directory), policy.act(observations), value, scores

    expected = run_commands("plain")
    with context():
        assert run_commands("changed") == expected
