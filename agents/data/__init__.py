"""Replay, collectors, worker processes and logged data."""
