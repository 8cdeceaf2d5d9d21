"""The networks and the algorithm that a config names, built-in or the user's."""

import inspect
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from gymnasium import Space
from torch import nn

from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.agents.algorithms import ALGORITHMS
from mafqi.agents.algorithms.base import Algorithm, AlgorithmContext, Mixer
from mafqi.agents.networks import NETWORKS
from mafqi.agents.networks.agents import Agents
from mafqi.agents.networks.state import StateEncoder
from mafqi.agents.runtime import seed_global_rng, use_float32
from mafqi.config import Config, usercode
from mafqi.envs import get_parameters
from mafqi.envs.errors import InputError, make_unknown_error

AlgorithmClass = type[Mixer] | type[Algorithm]

MAX_WEIGHTS = 200_000_000
# Below this many multiply-adds per batch, the CPU ends an update before a GPU has launched its kernels.
_MIN_GPU_WORK = 50_000_000


def find_algorithm(algo: str | type) -> AlgorithmClass:
    found = (ALGORITHMS.get(algo) or usercode.load_object(algo)) if isinstance(algo, str) else algo
    if not (isinstance(found, type) and issubclass(found, Mixer | Algorithm)):
        raise InputError(
            f"{algo} is not a mixer or an algorithm. Subclass mafqi.Mixer or mafqi.Algorithm, as "
            "examples/my_mixer.py and examples/my_algorithm.py do."
        )
    return found


def find_network(network: str | type) -> type[nn.Module]:
    found = (NETWORKS.get(network) or usercode.load_object(network)) if isinstance(network, str) else network
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise InputError(
            f"{network} is not a network. Subclass torch.nn.Module, as examples/my_network.py does."
        )
    return found


def list_required_parameters(cls: type) -> list[str]:
    return [name for name, default in get_parameters(cls).items() if default is inspect.Parameter.empty]


def make_agents(
    config: Config, spec: TeamSpec, network_class: type[nn.Module], q_max: float, seed: int
) -> Agents:
    """`q_max` bounds the team's value. A network gets the settings that its constructor requires by name."""
    required, named = list_required_parameters(network_class), get_parameters(network_class)
    # A setting that the user gave also overrides a parameter's default.
    required += [name for name in ("hidden_sizes", "layer_norm") if name in named and getattr(config, name)]
    if config.layer_norm and "layer_norm" not in required:
        raise InputError(f"--layer-norm does not apply to --network {config.network}. Drop one of them.")
    sizes = [*(config.hidden_sizes or ()), spec.n_actions]
    network_count = 1 if config.share else spec.n_agents
    _check_weight_count(network_count * sum(a * b for a, b in pairwise(sizes)))

    def make_network(space: Space[Any], n_actions: int, n_agents: int) -> nn.Module:
        available = {
            name: getattr(config, name) for name in ("hidden_sizes", "layer_norm", "sparsity", "path_norm")
        }
        available |= {"n_agents": n_agents, "has_dynamic_agents": spec.has_dynamic_agents}
        available |= {"utility_bound": q_max / spec.n_agents}
        arguments = {name: available[name] for name in required if name in available} | config.network_args
        network = _construct(network_class, (space, n_actions), arguments, "network")
        _check_weight_count(network_count * sum(parameter.numel() for parameter in network.parameters()))
        return network

    with use_float32(), seed_global_rng(seed):
        return Agents(spec, make_network, bool(config.share), config.input_clip).eval()


def make_algorithm(config: Config, agents: Agents, algorithm_class: AlgorithmClass, seed: int) -> Algorithm:
    """It is in eval mode, which it leaves only during a fit."""
    with use_float32(), seed_global_rng(seed):
        encoder = None
        if algorithm_class.uses_state:
            encoder = StateEncoder(agents.spec, config.input_clip, bool(config.convolutional_state))
        outlier_threshold = config.outlier_threshold or torch.inf
        context = AlgorithmContext(
            agents, encoder, config.td_lambda or 0.0, outlier_threshold, config.advantage_weight or 0.0
        )
        if issubclass(algorithm_class, Mixer):
            algorithm = Algorithm(
                context, _construct(algorithm_class, context.sizes, config.algo_args, "algo")
            )
        else:
            algorithm = _construct(algorithm_class, (context,), config.algo_args, "algo")
    if config.double_q:
        algorithm.add_target_network()
    return algorithm.eval()


def select_device(config: Config, agents: Agents) -> torch.device:
    if config.device == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda needs a GPU and a CUDA build of torch. Use --device cpu.")
    weight_count = sum(parameter.numel() for parameter in agents.networks[0].parameters())
    is_large = (config.batch_size or 0) * agents.spec.n_agents * weight_count > _MIN_GPU_WORK
    on_gpu = config.device == "cuda" or (config.device == "auto" and is_large and torch.cuda.is_available())
    return torch.device("cuda" if on_gpu else "cpu")


def _construct[T](cls: type[T], positional: tuple[Any, ...], arguments: dict[str, Any], setting: str) -> T:
    """Call a constructor, and name the cause where `arguments` from --SETTING-arg do not match it."""
    constructor: Callable[..., T] = cls
    try:
        return constructor(*positional, **arguments)
    except InputError:
        raise
    except Exception as error:
        known = [
            name for name, default in get_parameters(cls).items() if default is not inspect.Parameter.empty
        ]
        for name in arguments:
            if f"unexpected keyword argument {name!r}" not in str(error):
                continue
            if not known:
                raise InputError(f"{cls.__name__} has no parameters. Drop --{setting}-arg {name}.") from None
            raise make_unknown_error(f"{cls.__name__} parameter", name, known) from None
        try:
            inspect.signature(cls).bind(*positional, **arguments)
        except TypeError:
            raise InputError(
                f"{error}. It receives {len(positional)} positional arguments, as docs/extending.md shows, "
                f"and each --{setting}-arg KEY=VALUE."
            ) from None
        given = {name: value for name, value in arguments.items() if name in known}
        if given and cls in (*ALGORITHMS.values(), *NETWORKS.values()):  # a user's class keeps its traceback
            raise InputError(
                f"{cls.__name__} cannot use {given} ({error}). Correct --{setting}-arg."
            ) from None
        raise


def _check_weight_count(count: int) -> None:
    if count > MAX_WEIGHTS:
        raise InputError(
            f"The networks would have {count:,} weights or more; the limit is {MAX_WEIGHTS:,}. "
            "Set smaller --hidden-sizes, or --share True."
        )
