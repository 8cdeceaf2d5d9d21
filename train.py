"""The same as `mafqi train`."""

import sys

from mafqi.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]], "train.py"))
