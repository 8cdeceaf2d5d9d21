"""SOAP and Adam against independent implementations."""

import copy

import pytest
import pytorch_optimizer
import torch
from learner_tools import make_generator
from torch import nn

from mafqi.agents.optimizer import BETAS, SOAP, make_optimizer


def make_parameters(*shapes):
    generator = make_generator()
    return [nn.Parameter(torch.randn(shape, generator=generator)) for shape in shapes]


def apply_random_gradients(parameters, optimizers, step_count, seed=1):
    generator = make_generator(seed)
    for _ in range(step_count):
        for parameter in parameters:
            parameter.grad = torch.randn(parameter.shape, generator=generator)
        for optimizer in optimizers:
            optimizer.step()


def fit_least_squares(model, optimizer, x, y, step_count, learning_rate):
    for group in optimizer.param_groups:
        group["lr"] = learning_rate
    for _ in range(step_count):
        optimizer.zero_grad()
        ((model(x) - y).square().sum() / 2).backward()
        optimizer.step()
    return (model(x) - y).square().mean().item()


def test_soap_equals_the_reference_until_its_second_basis():
    ours, reference, initial = (make_parameters((5, 5), (5, 5), (5,)) for _ in range(3))
    apply_random_gradients(ours, [SOAP(ours, lr=0.1)], 9)
    optimizer = pytorch_optimizer.SOAP(reference, 0.1, BETAS, weight_decay=0.0, precondition_frequency=100)
    apply_random_gradients(reference, [optimizer], 9)
    torch.testing.assert_close(ours, reference, atol=1e-3, rtol=0)
    assert all((after - before).abs().max() > 0.1 for after, before in zip(ours, initial, strict=True))


def test_stacked_parameters_equal_separate_optimizers():
    shapes = [(4, 4), (3,), (4, 4), (4, 1, 2, 2), (3,), (), (4, 1, 2, 2)]
    stacked, separate = make_parameters(*shapes), make_parameters(*shapes)
    apply_random_gradients(stacked, [SOAP(stacked, 0.01, weight_decay=0.1)], 110)
    apply_random_gradients(separate, [SOAP([p], 0.01, weight_decay=0.1) for p in separate], 110)
    torch.testing.assert_close(stacked, separate, atol=1e-3, rtol=0)


def test_soap_continues_exactly_from_its_state_dict():
    original = make_parameters((4, 3), (4, 3), (3,))
    optimizer = SOAP(original, 0.01)
    apply_random_gradients(original, [optimizer], 6)
    restored = copy.deepcopy(original)
    restored_optimizer = SOAP(restored, 0.01)
    restored_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    apply_random_gradients(original, [optimizer], 6, seed=2)
    apply_random_gradients(restored, [restored_optimizer], 6, seed=2)
    torch.testing.assert_close(original, restored, atol=0, rtol=0)


@pytest.mark.parametrize(("name", "update_count"), [("adam", 3), ("soap", 2)])
def test_weight_decay_applies_to_matrices_alone(name, update_count):
    model = nn.Linear(4, 3)
    weight, bias = model.weight.detach().clone(), model.bias.detach().clone()
    x = torch.zeros(0, 4)  # no rows, so the gradient is 0
    fit_least_squares(model, make_optimizer(name, model, weight_decay=0.5), x, x[:, :3], 3, 0.2)
    torch.testing.assert_close([model.weight, model.bias], [0.9**update_count * weight, bias])


def test_adam_equals_torchs():
    generator = make_generator()
    x, y = torch.randn(20, 4, generator=generator), torch.randn(20, 3, generator=generator)
    ours = nn.Linear(4, 3, bias=False)
    reference = copy.deepcopy(ours)
    fit_least_squares(ours, make_optimizer("adam", ours, weight_decay=0.1), x, y, 20, 0.01)
    optimizer = torch.optim.AdamW(reference.parameters(), betas=BETAS, weight_decay=0.1)
    fit_least_squares(reference, optimizer, x, y, 20, 0.01)
    torch.testing.assert_close(ours.state_dict(), reference.state_dict())


@pytest.mark.parametrize("output_size", [4, 300])  # 300 is too long a side to rotate
def test_soap_converges_sooner_than_adam_on_correlated_least_squares(output_size):
    generator = make_generator()
    rotation = torch.linalg.qr(torch.randn(8, 8, generator=generator)).Q
    x = torch.randn(200, 8, generator=generator) * torch.logspace(0, -2, 8) @ rotation
    y, errors = x @ torch.randn(8, output_size, generator=generator), {}
    for name in ("adam", "soap"):
        model = nn.Linear(8, output_size, bias=False)
        nn.init.zeros_(model.weight)
        errors[name] = fit_least_squares(model, make_optimizer(name, model, 0.0), x, y, 300, 0.03)
    assert errors["soap"] < errors["adam"] / 5
