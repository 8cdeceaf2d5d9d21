from run_tools import draws_figure, skip_final_figure  # noqa: F401
