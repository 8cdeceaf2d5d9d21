"""The other things that users call, on a small game and on the largest.

python benchmarks/calls.py
"""

import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
from commands import time_command

import mafqi
from mafqi.envs import GameEnv
from mafqi.training.checkpoints import save_checkpoint

SIZES = {"3 agents, 2 dimensions": {}, "64 agents, 16 dimensions": {"n_agents": 64, "state_dim": 16}}


def time_call(call: Callable[[], object], number: int = 1) -> float:
    return float(np.median(timeit.repeat(call, timer=time.process_time, number=number, repeat=3))) / number


def measure_calls(env_args: dict, directory: Path) -> dict[str, float]:
    callback_infos, rng = [], np.random.default_rng(0)
    settings = {"steps": 100_000, "collect_steps": 10_000, "gradient_steps": 1, "eval_every": 100_000}
    run = mafqi.train(
        "decomp-v0",
        "qmix",
        env_args=env_args,
        run_dir=directory / "run",
        callback=callback_infos.append,
        quiet=True,
        **settings,
    )
    policy = mafqi.load(run.path)
    env = GameEnv(policy.game, render_mode="rgb_array")
    observations, infos = env.reset(seed=0)
    s, a = policy.game.sample_states(10_000, rng), policy.game.sample_actions(10_000, rng)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = onnxruntime.InferenceSession(mafqi.export(run, directory / "policy.onnx"), options)
    inputs = {
        "observations": np.stack(list(observations.values()))[None],
        "action_mask": policy.spec.action_mask[None],
    }
    output_flags = ["--episodes", 10, "--gif", directory / "a.gif", "--plot", directory / "a.png"]
    return {
        "`evaluate.py`, 1,000 episodes": time_command("evaluate.py", run.path)[0],
        "`evaluate.py --episodes 10 --gif --plot`": time_command("evaluate.py", run.path, *output_flags)[0],
        "`mafqi.load`": time_call(lambda: mafqi.load(run.path)),
        "`policy.act`, one step": time_call(lambda: policy.act(observations, infos), 300),
        "`policy.act_batch`, 64 envs": time_call(lambda: policy.act_batch([observations] * 64), 10),
        "The exported policy in onnxruntime, one step": time_call(lambda: model.run(None, inputs), 300),
        "`policy.q_total`, 10,000 rows": time_call(lambda: policy.q_total(s, a)),
        "A checkpoint with 100,000 steps": time_call(
            lambda: save_checkpoint(run, callback_infos[0]._session)
        ),
        "`env.render`": time_call(env.render, 10),
    }


if __name__ == "__main__":
    columns = []
    for env_args in SIZES.values():
        with tempfile.TemporaryDirectory() as temporary_directory:
            columns.append(measure_calls(env_args, Path(temporary_directory)))
    print(f"| Milliseconds | {' | '.join(SIZES)} |\n|---|--:|--:|")
    for name in columns[0]:
        print(f"| {name} | {' | '.join(f'{1e3 * column[name]:,.2f}' for column in columns)} |")
