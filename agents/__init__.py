"""The learner, its algorithms and networks, replay, env adapters and the policy.

Axes are (batch, time, agent, ...) everywhere. Shapes are fixed, and masks take the place of filtering.
This module imports nothing, so that env workers can use the adapters without loading torch.
"""
