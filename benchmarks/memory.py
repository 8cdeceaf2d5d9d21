"""Is memory flat once the buffer is full? Trains for ten times the default length.

python benchmarks/memory.py [--env decomp-v0] [--algo vdn] [--times 10]
"""

import sys
import tempfile
from dataclasses import dataclass

import psutil

import mafqi
from mafqi.cli.flags import parse_flags
from mafqi.training.session import Session

ALLOWED_GROWTH = 0.05


@dataclass(frozen=True)
class Options:
    """Print a long run's resident memory, workers included, and fail if it grows."""

    env: str = "decomp-v0"
    algo: str = "vdn"
    times: int = 10
    """The run's length, as a multiple of the default."""


def measure_megabytes() -> float:
    process = psutil.Process()
    return sum(member.memory_info().rss for member in [process, *process.children(recursive=True)]) / 1e6


def main(options: Options) -> int:
    default = Session(mafqi.Config(env=options.env, algo=options.algo)).config
    steps, samples = options.times * default.steps, []

    def record_memory(session: mafqi.CallbackInfo) -> None:
        buffer = session.learner.buffer
        if len(buffer) == buffer.capacity:
            samples.append((session.progress.steps, measure_megabytes()))

    with tempfile.TemporaryDirectory() as run_directory:
        # Evaluations, logs and checkpoints as often as in a default run, or more, so that their leaks show.
        intervals = {
            "eval_every": default.eval_every,
            "log_every": default.log_every,
            "checkpoint_seconds": 5,
        }
        mafqi.train(
            options.env,
            options.algo,
            steps=steps,
            run_dir=run_directory,
            callback=record_memory,
            quiet=True,
            **intervals,
        )
    if len(samples) < 10:
        sys.exit("The buffer was not full for long enough. Raise --times.")

    print(f"The buffer is full from step {samples[0][0]:,} of {steps:,}.\n\n| Up to step | Peak memory, MB |")
    print("|---:|---:|")
    parts = [samples[i * len(samples) // 10 : (i + 1) * len(samples) // 10] for i in range(10)]
    peaks = [max(size for _, size in part) for part in parts]
    for part, peak in zip(parts, peaks, strict=True):
        print(f"| {part[-1][0]:,} | {peak:.0f} |")
    growth = max(peaks) / peaks[0] - 1
    print(f"\nGrowth after the first row: {growth:.1%} (at most {ALLOWED_GROWTH:.0%} counts as flat).")
    return int(growth > ALLOWED_GROWTH)


if __name__ == "__main__":
    sys.exit(main(parse_flags(Options, sys.argv[1:], "memory.py")))
