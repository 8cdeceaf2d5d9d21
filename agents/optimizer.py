"""SOAP (Vyas et al. 2024): AdamW in the eigenbases of each weight matrix's gradients.

On small networks a step costs more than Adam's, and several times fewer steps are needed.
"""

from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

BETAS = (0.9, 0.99)
_MAX_SIDE = 256  # a longer side is not rotated, because the cost is cubic in it
_COVARIANCE_INTERVAL, _COVARIANCE_DECAY = 4, 0.97
_BASIS_INTERVAL, _EARLY_BASIS_STEPS = 100, (8, 32)


def make_optimizer(name: str, module: nn.Module, weight_decay: float) -> "SOAP | torch.optim.Optimizer":
    """soap, adam or rmsprop. Weight decay spares vectors.

    The learning rate is a tensor, which the learner fills, so that a CUDA graph reads its current value.
    """
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    lr = parameters[0].new_zeros(())
    if name == "soap":
        return SOAP(parameters, lr, weight_decay)
    groups = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": weight_decay},
        {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
    ]
    if name == "rmsprop":  # with PyMARL's constants
        return torch.optim.RMSprop(groups, lr, alpha=0.99, eps=1e-5, capturable=lr.is_cuda)
    return torch.optim.AdamW(groups, lr, betas=BETAS, fused=True, capturable=lr.is_cuda)


class SOAP:
    """Parameters of one shape form a group and are updated as one stack.

    The first step only measures the bases. Vectors get plain Adam, with no weight decay.
    It has torch's interface but not its base class, whose first use takes a second to import the compiler.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float | Tensor, weight_decay: float = 0.0) -> None:
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[parameter.shape].append(parameter)
        self.param_groups: list[dict[str, Any]] = [
            {"params": stack, "lr": lr, "weight_decay": weight_decay * (len(shape) > 1)}
            for shape, stack in by_shape.items()
        ]
        self._states: list[dict[str, Tensor]] = []
        for tensors in by_shape.values():
            stack = _stack_matrices(tensors).detach()
            state = {"exp_avg": torch.zeros_like(stack), "exp_avg_sq": torch.zeros_like(stack)}
            state |= {"step": torch.zeros(()), "adam_step": stack.new_zeros(())}  # the host reads "step"
            for side, size in zip(("left", "right"), stack.shape[1:], strict=True):
                if size <= _MAX_SIDE and 1 < min(stack.shape[1:]) <= _MAX_SIDE:
                    state[f"{side}_basis"] = torch.eye(size, device=stack.device).repeat(len(stack), 1, 1)
                    state[f"{side}_covariance"] = torch.zeros_like(state[f"{side}_basis"])
            self._states.append(state)

    def state_dict(self) -> dict[str, Any]:
        """Each group's state is under the index of its first parameter."""
        starts = accumulate((len(group["params"]) for group in self.param_groups), initial=0)
        return {"state": dict(zip(starts, self._states, strict=False))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for index, state in self.state_dict()["state"].items():
            for name, tensor in state.items():
                tensor.copy_(state_dict["state"][index][name])

    def zero_grad(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def step(self) -> None:
        self.update_parameters()
        self.update_preconditioners()

    @torch.no_grad()
    def update_parameters(self) -> None:
        """The part of a step that is always the same, which a CUDA graph can hold."""
        states = self._states
        self._gradients = [
            _stack_matrices([torch.zeros_like(p) if p.grad is None else p.grad for p in group["params"]])
            for group in self.param_groups
        ]
        if not states[0]["step"]:
            return
        rotated = [_rotate(state, gradient) for state, gradient in zip(states, self._gradients, strict=True)]
        directions = [torch.zeros_like(gradient) for gradient in rotated]
        exp_avgs, exp_avg_sqs, steps = (
            [state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "adam_step")
        )
        adam(
            directions, rotated, exp_avgs, exp_avg_sqs, [], steps, fused=True, amsgrad=False, maximize=False,
            lr=1.0, beta1=BETAS[0], beta2=BETAS[1], eps=1e-8, weight_decay=0.0,
        )  # fmt: skip
        for group, state, direction in zip(self.param_groups, states, directions, strict=True):
            changes = _rotate(state, direction, inverse=True).view(-1, *group["params"][0].shape)
            for parameter, change in zip(group["params"], changes.unbind(), strict=True):
                if group["weight_decay"]:
                    change.sub_(parameter, alpha=group["weight_decay"])
                parameter.addcmul_(change, torch.as_tensor(group["lr"]))

    @torch.no_grad()
    def update_preconditioners(self) -> None:
        states = self._states
        step = int(states[0]["step"])
        states[0]["step"] += 1
        for state, gradient in zip(states, self._gradients, strict=True):
            if step % _COVARIANCE_INTERVAL == 0:
                _update_covariances(state, gradient)
            if step % _BASIS_INTERVAL == 0 or step in _EARLY_BASIS_STEPS:
                _update_bases(state)


def _stack_matrices(tensors: list[Tensor]) -> Tensor:
    """With axes (tensor, row, column). A vector is one column, and a kernel has a row per output channel."""
    first = tensors[0]
    return torch.stack(tensors).view(len(tensors), len(first) if first.dim() else 1, first.shape[1:].numel())


def _rotate(state: dict[str, Tensor], matrices: Tensor, inverse: bool = False) -> Tensor:
    """Into the bases, whose rows are eigenvectors, or back from them."""
    if (left := state.get("left_basis")) is not None:
        matrices = torch.bmm(left.mT if inverse else left, matrices)
    if (right := state.get("right_basis")) is not None:
        matrices = torch.bmm(matrices, right if inverse else right.mT)
    return matrices


def _update_covariances(state: dict[str, Tensor], gradient: Tensor) -> None:
    for side, matrices in (("left", gradient), ("right", gradient.mT)):
        if (covariance := state.get(f"{side}_covariance")) is not None:
            covariance.baddbmm_(matrices, matrices.mT, beta=_COVARIANCE_DECAY)


def _update_bases(state: dict[str, Tensor]) -> None:
    """Recompute the eigenvectors, and carry Adam's moments over to them."""
    exp_avg, exp_avg_sq = state["exp_avg"], state["exp_avg_sq"]
    for side, mean, square in (("left", exp_avg, exp_avg_sq), ("right", exp_avg.mT, exp_avg_sq.mT)):
        if (covariance := state.get(f"{side}_covariance")) is not None:
            # A non-finite gradient is reported by the learner, not by the eigensolver.
            basis = torch.linalg.eigh(covariance.nan_to_num().double()).eigenvectors.mT.float()
            change_of_basis = basis @ state[f"{side}_basis"].mT
            mean.copy_(change_of_basis @ mean)
            square.copy_(change_of_basis.square() @ square)
            state[f"{side}_basis"].copy_(basis)
