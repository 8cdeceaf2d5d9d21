"""The `mafqi` command."""

from mafqi.cli.main import main

__all__ = ["main"]
