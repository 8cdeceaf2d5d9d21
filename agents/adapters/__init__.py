"""Spaces, the team's description, the vector env interface, and one module per outside API."""
