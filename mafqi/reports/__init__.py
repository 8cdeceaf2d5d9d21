"""A page, tables and figures from a directory of runs. Nothing here imports torch."""
