"""A run's settings, and the env, networks and algorithm that they name."""

from mafqi.config.settings import Config

__all__ = ["Config"]
