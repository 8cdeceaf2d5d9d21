"""The check that agents who act on their own utilities also maximize a mixer's output."""

import torch

from mafqi.agents.algorithms.base import Algorithm

_PROBE_COUNT = 256


def is_monotone(algorithm: Algorithm) -> bool:
    """Whether, on random inputs, no rise in a utility lowers the output. A dueling mixer is exempt."""
    mixer, encoder = algorithm.mixer, algorithm.state_encoder
    if mixer is None or mixer.dueling:
        return True
    generator = torch.Generator()
    q, state = (
        torch.randn(_PROBE_COUNT, size, generator=generator).to(algorithm.progress.device)
        for size in (algorithm.agents.spec.n_agents, encoder.output_size if encoder else 0)
    )
    with torch.enable_grad():
        (gradient,) = torch.autograd.grad(mixer(q.requires_grad_(), state).sum(), q)
    return bool(gradient.min() > -1e-6)
