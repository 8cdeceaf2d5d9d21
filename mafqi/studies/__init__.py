"""Measurements of the paper's claims, one module each. docs/theory.md gives their results.

A study defines three functions. `list_trials(quick)` returns the settings of each trial,
`run_trial(seed, **settings)` returns rows of the CSV, and `make_report(table)` the figure and the findings.
"""

STUDIES = ("iterations", "samples", "agents", "width", "discount", "closure", "coverage")
