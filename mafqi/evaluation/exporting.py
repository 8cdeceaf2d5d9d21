"""`mafqi.export`: a run's policy as an ONNX model or a torch.export program, which need no other code."""

import contextlib
import importlib.util
import io
import json
import logging
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from mafqi.agents.adapters.images import DownscaledImage
from mafqi.agents.adapters.spaces import format_one_line, iterate_leaves
from mafqi.agents.data.batch import Inputs
from mafqi.agents.networks.agents import Agents
from mafqi.agents.runtime import use_float32
from mafqi.envs.errors import InputError
from mafqi.evaluation.loading import SavedPolicy, Which
from mafqi.runs import files
from mafqi.runs.directory import Run
from mafqi.runs.files import PathLike

_METADATA_KEY = "mafqi"


def export(
    path: PathLike,
    out: PathLike,
    *,
    which: Which = "final",
    trust_code: bool = False,
    network: str | type | None = None,
) -> Path:
    """Write the run's greedy policy to `out`, a FILE.onnx or a FILE.pt2, and return that path."""
    output_path = Path(out).expanduser()
    if (suffix := output_path.suffix.lower()) not in (".onnx", ".pt2"):
        raise InputError(f"--out {output_path}: the name must end in .onnx or .pt2.")
    if suffix == ".onnx" and not importlib.util.find_spec("onnxscript"):
        raise InputError("ONNX export needs onnxscript. Install it with: pip install 'mafqi[export]'")
    files.check_replaceable(output_path)
    saved = SavedPolicy(Run.open(path), trust_code, network=network, which=which)
    metadata = json.dumps({"steps": saved.steps, **saved.policy.spec.to_dict()})
    with use_float32(), _translate_export_errors(saved.policy.agents):
        module = ExportedPolicy(saved.policy.agents).requires_grad_(False).eval()
        content = (_serialize_onnx if suffix == ".onnx" else _serialize_program)(module, metadata)
    with files.replace_own_file(output_path) as temporary:
        temporary.write_bytes(content)
    return output_path


class ExportedPolicy(nn.Module):
    """One greedy step on tensors with axes (batch, agent, ...). An agent with no allowed action is absent."""

    own_actions: Tensor
    action_starts: Tensor

    def __init__(self, agents: Agents) -> None:
        super().__init__()
        self.agents, spec = agents, agents.spec
        self.register_buffer("own_actions", torch.tensor(spec.action_mask))
        starts = [
            int(space.start) if isinstance(space, spaces.Discrete) else 0 for space in spec.action_spaces
        ]
        self.register_buffer("action_starts", torch.tensor(starts))
        self.leaves = [list(iterate_leaves(space)) for space in spec.observation_spaces]
        self.input_size = max(sum(map(_get_source_size, leaves)) for leaves in self.leaves)

    def make_example_inputs(self) -> dict[str, Tensor]:
        """A batch of 2, because torch.export takes a size of 1 for a constant."""
        spec = self.agents.spec
        dtype = torch.float64 if spec.observation_dtype == "float64" else torch.float32
        inputs = {
            "observations": torch.zeros(2, spec.n_agents, self.input_size, dtype=dtype),
            "action_mask": torch.ones(2, spec.n_agents, spec.n_actions, dtype=torch.bool),
        }
        hidden_state = torch.zeros(2, spec.n_agents, self.agents.hidden_size)
        return inputs | ({"hidden_state": hidden_state} if self.agents.hidden_size else {})

    def forward(
        self, observations: Tensor, action_mask: Tensor, hidden_state: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        action_mask = action_mask & self.own_actions
        agent_mask = action_mask.any(-1)
        observations = self._downscale_images(torch.where(agent_mask[..., None], observations, 0))
        step = [x[:, None] for x in (observations, action_mask, agent_mask, observations[:, 0, :0])]
        utilities, hidden_state = self.agents.unroll(Inputs(*step)._replace(hidden_state=hidden_state))
        actions = torch.where(action_mask, utilities[:, 0], -torch.inf).argmax(-1) + self.action_starts
        return actions if hidden_state is None else (actions, hidden_state)

    def _downscale_images(self, observations: Tensor) -> Tensor:
        """Training downscales very large images as they arrive, before the networks."""
        if not any(isinstance(leaf, DownscaledImage) for leaves in self.leaves for leaf in leaves):
            return observations
        rows = []
        for index, leaves in enumerate(self.leaves):
            sizes = [*map(_get_source_size, leaves)]
            parts = [
                _downscale_image(part, leaf) if isinstance(leaf, DownscaledImage) else part
                for part, leaf in zip(
                    observations[:, index, : sum(sizes)].split(sizes, 1), leaves, strict=True
                )
            ]
            row = torch.cat(parts, 1)
            rows.append(nn.functional.pad(row, (0, self.agents.spec.observation_size - row.shape[1])))
        return torch.stack(rows, 1)


def _get_source_size(leaf: Any) -> int:
    return int(np.prod(leaf.source_shape)) if isinstance(leaf, DownscaledImage) else spaces.flatdim(leaf)


def _downscale_image(features: Tensor, space: DownscaledImage) -> Tensor:
    """`space.downscale` for (batch, feature): block means, rounded half up."""
    (height, width), (row_factor, column_factor) = space.source_shape[:2], space.factors
    row_count, column_count = space.shape[:2]

    def sum_blocks(images: Tensor) -> Tensor:
        padding = (0, 0, 0, column_count * column_factor - width, 0, row_count * row_factor - height)
        shape = (-1, row_count, row_factor, column_count, column_factor, images.shape[3])
        return nn.functional.pad(images, padding).reshape(shape).sum((2, 4)).double()

    counts = sum_blocks(torch.ones(1, height, width, 1))
    sums = sum_blocks(features.unflatten(1, (height, width, -1)))
    return (sums / counts + 0.5).floor().flatten(1).to(features.dtype)


def _trace_policy(module: ExportedPolicy) -> torch.export.ExportedProgram:
    inputs, batch = module.make_example_inputs(), torch.export.Dim("batch")
    trace = partial(
        torch.export.export, module, (*inputs.values(),), dynamic_shapes=[{0: batch}] * len(inputs)
    )
    try:
        program = trace(strict=False)
    except Exception:  # only the strict tracer keeps len(x) dynamic, but it refuses recurrent layers
        program = trace(strict=True)
    for node in program.graph.nodes:  # they quote the source files, with their paths
        node.meta.pop("stack_trace", None)
    return program


def _serialize_program(module: ExportedPolicy, metadata: str) -> bytes:
    file = io.BytesIO()
    torch.export.save(_trace_policy(module), file, extra_files={_METADATA_KEY: metadata})
    return file.getvalue()


def _serialize_onnx(module: ExportedPolicy, metadata: str) -> bytes:
    input_names = list(module.make_example_inputs())
    program = torch.onnx.export(
        _trace_policy(module),
        input_names=input_names,
        output_names=["actions", "next_hidden_state"][: len(input_names) - 1],
        dynamic_shapes=[{0: "batch"} for _ in input_names],
        verbose=False,
    )
    assert program is not None
    program.model.metadata_props[_METADATA_KEY] = metadata
    content: bytes = program.model_proto.SerializeToString()
    return content


@contextlib.contextmanager
def _translate_export_errors(agents: Agents) -> Iterator[None]:
    """The exporters log pages about their own internals. A failure keeps its first cause, in one line."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise InputError(
            f"{type(agents.networks[0]).__name__} cannot be exported ({format_one_line(cause):.200}). In its "
            "forward, do not branch on a tensor's values or call NumPy, and write x.shape[0] for len(x)."
        ) from error
    finally:
        logging.disable(previous_level)
