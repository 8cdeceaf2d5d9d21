"""Kills runs 50 times at random moments, and resumes them. Forking avoids importing torch each time."""

import multiprocessing
import random
import signal
import time
from itertools import count
from pathlib import Path

from run_tools import train_short

import mafqi
from mafqi.training.tensorboard_logger import TensorBoardLogger

KILL_COUNT = 50


def train_or_resume(directory):
    if Path(directory, "run.json").exists():
        mafqi.resume(directory, quiet=True)
    else:
        train_short(directory, checkpoint_seconds=0)  # most of its time goes into saving


def run_and_kill(directory, seconds):
    """Whether the run was still going after `seconds`. None lets it finish."""
    process = multiprocessing.get_context("fork").Process(target=train_or_resume, args=(directory,))
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


if __name__ == "__main__":
    TensorBoardLogger.log_figure = lambda self: None
    train_or_resume("uninterrupted")
    start = time.perf_counter()
    run_and_kill("timed", None)
    seconds, rng, kill_count = time.perf_counter() - start, random.Random(0), 0
    for number in count():
        directory = f"killed-{number}"
        while kill_count < KILL_COUNT and run_and_kill(directory, rng.uniform(0, 0.7 * seconds)):
            kill_count += 1
            if Path(directory, "run.json").exists():
                mafqi.load(directory)
        run_and_kill(directory, None)
        if kill_count == KILL_COUNT:
            break
