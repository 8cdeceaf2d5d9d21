"""Converts the tensors of format 1. Only this module knows their names and layouts.

Format 1 stacked the agents' weights as (agent, output, input), and had the presence flag as the last
feature of an observation. Its optimizer state is dropped: a resumed run estimates the moments again.
"""

import json
import re

import numpy as np
import torch
from torch import Tensor

from mafqi.agents.algorithms import QMIX, Algorithm
from mafqi.agents.networks.agents import Agents
from mafqi.agents.networks.mlp import InputLayer
from mafqi.runs.tensors import Tensors, add_prefix, select_prefix

_HYPERNETWORKS = {"hyper": "hypernetwork", "transform": "transformation", "weights": "advantage_weights"}
_HYPERNETWORK_TENSORS = {
    "weight": "hidden.weight",
    "bias": "hidden.bias",
    "head_weight": "head.weight",
    "head_bias": "head.bias",
}


def migrate_agents(old: Tensors, agents: Agents) -> Tensors:
    """The state dict of `agents`, from the state dict of a format-1 policy."""
    scale = select_prefix("agents.obs_scale.", old)
    new = add_prefix("normalizer.", _migrate_normalizer(scale, agents.normalizer.gain.shape))
    for index, network in enumerate(agents.networks):
        layers = _get_layers(select_prefix("agents.network.", old), index, agents.share)
        assert isinstance(network.input_layer, InputLayer)
        center, gain = (scale[name][index, :, 0] for name in ("center", "gain"))
        values = _migrate_input_layer(*layers[0], center, gain, network.input_layer)
        if agents.hidden_size:  # format 1's last feed-forward layer computed the GRU's gates
            *layers, (recurrent_weight, recurrent_bias), head = layers
            gate_count = len(recurrent_weight)
            weight, bias = (
                layers.pop() if len(layers) > 1 else (torch.eye(gate_count), torch.zeros(1, gate_count))
            )
            gru = [weight, recurrent_weight, bias[0], recurrent_bias[0]]
            values += (
                [x for weight, bias in layers[1:] for x in (weight, bias[0])] + gru + [head[0], head[1][0]]
            )
        else:
            values += [x for weight, bias in layers[1:] for x in (weight, *bias)]
        for (name, parameter), value in zip(network.state_dict().items(), values, strict=True):
            new[f"networks.{index}.{name}"] = value[: len(parameter)]  # drops the padded actions
    return new


def migrate_algorithm(old: Tensors, algorithm: Algorithm, old_target: Tensors | None = None) -> Tensors:
    """The state dict of `algorithm`, from the state dict of a format-1 policy."""
    new = add_prefix("agents.", migrate_agents(old, algorithm.agents))
    if encoder := algorithm.state_encoder:
        scale = select_prefix("state_scale.", old)
        if not algorithm.agents.spec.state_size:  # the mixer read the agents' standardized observations
            shape = (algorithm.agents.spec.n_agents, -1)
            scale = {
                name: x if name == "count" else x.flatten(1).expand(shape).flatten()
                for name, x in select_prefix("agents.obs_scale.", old).items()
            }
        new |= add_prefix(
            "state_encoder.normalizer.", _migrate_normalizer(scale, encoder.normalizer.gain.shape)
        )
    new |= {f"value_normalizer.{name}": old[f"value_scale.{name}"] for name in ("shift", "scale")}
    for name, tensor in _migrate_normalizer(
        select_prefix("value_scale.payoffs.", old), torch.Size([1, 1])
    ).items():
        if name.startswith("moments."):
            new[f"value_normalizer.{name}"] = tensor.reshape(())
    expected_names = algorithm.state_dict().keys()
    for name, tensor in select_prefix("mixer.", old).items():
        if f"mixer.{name}" in expected_names:  # a user's mixer
            new[f"mixer.{name}"] = tensor
        else:
            module, leaf = name.split(".")
            new[f"mixer.{_HYPERNETWORKS[module]}.{_HYPERNETWORK_TENSORS[leaf]}"] = (
                tensor[:, 0] if "bias" in leaf else tensor
            )
    if "mixer.hyper.head_bias" in old and isinstance(algorithm.mixer, QMIX):
        new["mixer.leak"] = torch.zeros(())
    if algorithm.target_network:
        new |= add_prefix("target_network.", migrate_algorithm(old_target or old, algorithm.target_network))
    return new


def migrate_checkpoint(old: Tensors, algorithm: Algorithm, num_envs: int) -> Tensors:
    state = migrate_algorithm(select_prefix("q/", old), algorithm, select_prefix("judge/", old))
    new = add_prefix("algorithm/", state)
    if len(old["buffer/newest"]) == num_envs and "source/delivered" not in old:
        new |= add_prefix("buffer/", _migrate_buffer(select_prefix("buffer/", old), algorithm.agents))
    if "source/states" in old:
        rng_state = np.random.default_rng(int(old["buffer/added"])).bit_generator.state
        collector = {
            "states": old["source/states"],
            "episode_steps": old["source/age"],
            "total_reward": old["source/returns"],
        }
        collector["rng"] = torch.tensor(list(json.dumps(rng_state).encode()), dtype=torch.uint8)
        if "source/memory" in old:
            collector["hidden_state"] = old["source/memory"].permute(2, 0, 1)
        new |= add_prefix("collector/", collector)
    return new


def _get_layers(old: Tensors, index: int, share: bool) -> list[tuple[Tensor, Tensor]]:
    """Each layer's weight (output, input) and its biases (agent, output), for one network."""
    count = sum(bool(re.fullmatch(r"layers\.\d+\.weight", name)) for name in old)
    names = [f"layers.{number}" for number in range(count)] + ["recurrent", "head"] * ("head.weight" in old)
    owners = slice(None) if share else slice(index, index + 1)
    layers = [(old[f"{name}.weight"][index], old[f"{name}.bias"][owners, :, 0]) for name in names]
    return layers + ([(old["output"][index], torch.empty(0, 0))] if "output" in old else [])


def _migrate_input_layer(
    weight: Tensor, biases: Tensor, center: Tensor, gain: Tensor, layer: InputLayer
) -> list[Tensor]:
    """An absent agent's input was a standardized 0, and is now 0. The bias and flag weight absorb that."""
    size = layer.linear.in_features - layer.has_dynamic_agents
    offset = weight @ (-center * gain)
    if layer.has_dynamic_agents:
        present_offset = weight[:, size:] @ ((torch.eye(len(gain))[-1] - center) * gain)[size:]
        weight = torch.cat([weight[:, :size], (present_offset - offset)[:, None]], 1)
        biases = biases + offset
    if layer.agent_bias is None:
        return [weight, biases[0]]
    return [biases, weight, torch.zeros_like(biases[0])]


def _migrate_normalizer(old: Tensors, shape: torch.Size) -> Tensors:
    def expand(tensor: Tensor) -> Tensor:
        return tensor.reshape(-1, old["mean"].shape[-1])[:, : shape[1]].expand(shape)

    new = {f"moments.{name}": expand(old[name]) for name in ("mean", "low", "high")}
    new |= {"moments.squared_error": expand(old["square"]), "moments.count": old["count"].expand(shape)}
    return new | {
        "center": expand(old["center"]),
        "gain": expand(old["gain"]),
        "is_adaptive": torch.ones(shape, dtype=torch.bool),
    }


def _migrate_buffer(old: Tensors, agents: Agents) -> Tensors:
    """From one ring, in which each row is linked to its env's next row, to a ring per env."""
    spec, row_count, num_envs = agents.spec, len(old["next"]), len(old["newest"])
    next_rows = old["next"].tolist()
    env_indices = dict(zip(old["newest"].tolist(), range(num_envs), strict=True))
    oldest_first = (torch.arange(row_count) + int(old["added"])) % row_count
    rows_by_env: list[list[int]] = [[] for _ in range(num_envs)]
    for row in reversed(oldest_first.tolist()):
        env_indices[row] = env_indices[row if next_rows[row] < 0 else next_rows[row]]
        rows_by_env[env_indices[row]].append(row)
    sequences = [torch.tensor(rows[::-1], dtype=torch.int64) for rows in rows_by_env]
    rows = torch.nn.utils.rnn.pad_sequence(sequences, padding_value=-1).flatten()  # (time * env,)
    observations, episode_step = old["obs"][rows], old["age"][rows] * (rows >= 0)
    is_present = (
        observations[..., -1] > 0
        if spec.has_dynamic_agents
        else torch.ones(observations.shape[:2], dtype=torch.bool)
    )
    return {
        "observations": observations[..., : spec.observation_size],
        "action_mask": old["mask"][rows]
        if "mask" in old
        else torch.tensor(spec.action_mask).expand(len(rows), -1, -1),
        "agent_mask": is_present,
        "state": old["state"][rows] if "state" in old else torch.empty(len(rows), 0),
        **{name: old[name][rows] for name in ("actions", "reward", "terminated")},
        "episode_step": episode_step,
        "has_next": torch.cat([episode_step[num_envs:] > 0, torch.zeros(num_envs, dtype=torch.bool)]),
        "row_counts": torch.tensor([len(sequence) for sequence in sequences]),
        "max_episode_step": old["age"].max(),
    }
