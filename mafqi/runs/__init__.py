"""Run directories. Reading one does not import torch."""

from mafqi.runs.directory import Run

__all__ = ["Run"]
