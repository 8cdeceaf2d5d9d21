"""The safetensors files of a run directory."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from mafqi.runs import directory, files

Tensors = dict[str, torch.Tensor]


def write_tensors(path: Path, tensors: Tensors, header: dict[str, Any]) -> None:
    # safetensors refuses tensors that share memory, such as tied weights. The buffer is too large to copy.
    separate = {
        name: tensor.detach().to("cpu", copy=not name.startswith("buffer/")).contiguous()
        for name, tensor in tensors.items()
    }
    header = {"format": directory.FORMAT, "format_version": directory.FORMAT_VERSION, **header}
    with files.replace_atomically(path, SafetensorError) as temporary:
        save_file(separate, temporary, {"mafqi": json.dumps(header)})


def read_tensors(path: Path) -> tuple[Tensors, dict[str, Any]]:
    """The tensors and the header. The tensors map the file, so clone any that must outlive it."""
    with files.translate_read_errors(path, SafetensorError), safe_open(path, "pt") as file:
        header = json.loads((file.metadata() or {}).get("mafqi", "null"))
        directory.check_format(path, header)
        return {name: file.get_tensor(name) for name in file.keys()}, header  # noqa: SIM118


def add_prefix(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def select_prefix(prefix: str, tensors: Tensors) -> Tensors:
    """The tensors whose names start with `prefix`, under the rest of their names."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
