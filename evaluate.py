"""The same as `mafqi evaluate`."""

import sys

from mafqi.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]], "evaluate.py"))
