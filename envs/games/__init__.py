"""One game per module."""
