"""`--init-from`: the settings that a new run inherits from a source run, and the transfer of its weights."""

from typing import Any

from torch import nn

from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.agents.algorithms import Algorithm
from mafqi.config import Config, usercode
from mafqi.config.derivation import get_derived_settings
from mafqi.config.settings import ARGUMENT_FIELDS
from mafqi.envs.errors import InputError
from mafqi.evaluation.loading import SavedPolicy, find_code, get_spec
from mafqi.runs.directory import Run
from mafqi.runs.tensors import Tensors, select_prefix

# The settings that go with each part of the source run. A part that the user replaces passes on none.
_INHERITED_SETTINGS = {
    "network": (
        *("preset", "network_args", "hidden_sizes", "share", "layer_norm"),
        *("downscale_images", "input_clip", "sparsity", "path_norm"),
    ),
    "algo": ("algo_args", "convolutional_state"),
    "env": ("env_args", "team", "others", "team_reward", "gamma"),
}


def get_inherited_settings(settings: dict[str, Any], trust_code: bool) -> dict[str, Any]:
    """The source run's network, algorithm and env, as far as the new run's `settings` do not give them.

    The values of those three may be Python objects.
    """
    config = Config.of(settings).resolve_paths()
    if not config.init_from:
        return {}
    source, derived = Run.open(config.init_from), get_derived_settings(config)
    if config.preset and not source.config.preset:
        raise InputError(
            f"{source.path} lacks the networks of --preset {config.preset}. Drop it or --init-from."
        )
    given = {name for name in settings if getattr(config, name) not in (None, "")} - derived
    given |= {"gamma"} & config.env_args.keys()
    names = []
    for part, dependents in _INHERITED_SETTINGS.items():
        old, new = (usercode.get_short_name(getattr(each, part) or "") for each in (source.config, config))
        if part not in given or (part != "env" and old == new):
            names += [part, *dependents]
    inherited = {}
    for name in names:
        value = getattr(source.config, name)
        if name in ARGUMENT_FIELDS:
            inherited[name] = value | getattr(config, name)
        elif name not in given and not (
            name in _INHERITED_SETTINGS["env"] and name in source.derived_settings
        ):
            is_code = name in source.config.get_code_references()
            inherited[name] = find_code(source, name, trust_code) if is_code else value
    return inherited


def transfer_weights(config: Config, algorithm: Algorithm, trust_code: bool) -> str:
    """Copy the final weights of the run `config.init_from` to `algorithm`, and return a note on it."""
    source = Run.open(config.init_from or "")
    source_spec, spec = get_spec(source), algorithm.agents.spec
    _check_compatible(source, source_spec, spec, bool(config.share))
    saved = SavedPolicy(source, trust_code)
    tensors = saved.policy.algorithm.state_dict() if saved.format_version == 1 else saved.tensors
    agent_tensors = _resize_team(select_prefix("agents.", tensors), algorithm.agents, source_spec, spec)
    if mismatch := _find_mismatch(agent_tensors, algorithm.agents.state_dict()):
        raise InputError(
            f"--init-from: the networks of {source.path} do not fit this run's, which differ in {mismatch}. "
            "Leave out --network and its settings, so that they are inherited."
        )
    algorithm.agents.load_state_dict(agent_tensors)
    algorithm.agents.project()
    # The moments of the source's rewards are left out, so that the scale follows the new ones.
    normalizer = {
        f"value_normalizer.{name}": tensors[f"value_normalizer.{name}"] for name in ("shift", "scale")
    }
    mixer, expected = _select_mixer(tensors), _select_mixer(algorithm.state_dict())
    is_same_algo = usercode.get_short_name(source.config.algo) == usercode.get_short_name(config.algo)
    has_mixer = is_same_algo and source_spec.n_agents == spec.n_agents and not _find_mismatch(mixer, expected)
    algorithm.load_state_dict(normalizer | (mixer if has_mixer else {}), strict=False)
    algorithm.update_target_network()
    note = f"The weights start from those of {source.path} at step {saved.steps:,}."
    if expected and not has_mixer:
        note += " The mixer starts afresh, because the algorithm, the state or the team's size differs."
    return note


def _check_compatible(source: Run, source_spec: TeamSpec, spec: TeamSpec, share: bool) -> None:
    if source_spec.n_agents != spec.n_agents and not (share and source.config.share):
        raise InputError(
            f"--init-from: {source.path} has {source_spec.n_agents} agents and this env has {spec.n_agents}. "
            "The team's size can change only if both runs have --share True."
        )
    for label, name in (("observed numbers", "observation_size"), ("actions", "n_actions")):
        if (old := getattr(source_spec, name)) != (new := getattr(spec, name)):
            raise InputError(
                f"--init-from: the agents of {source.path} have {old} {label} and this env's have {new}. "
                "Use an env whose agents have the same spaces, or drop --init-from."
            )


def _resize_team(tensors: Tensors, agents: nn.Module, source_spec: TeamSpec, spec: TeamSpec) -> Tensors:
    """Tensors with a row per agent get the rows of the source's agents, which repeat in a larger team."""
    if source_spec.n_agents == spec.n_agents:
        return tensors
    rows = [
        source_spec.agent_indices.get(name, i % source_spec.n_agents) for i, name in enumerate(spec.names)
    ]
    resized = {}
    for name, initial in agents.state_dict().items():
        if name in tensors:
            is_per_agent = (*tensors[name].shape[:1], *initial.shape[:1]) == (source_spec.n_agents, len(rows))
            resized[name] = tensors[name][rows] if is_per_agent else tensors[name]
        elif source_spec.n_agents == 1 and initial.shape[:1] == (len(rows),):  # one agent needs no identity
            resized[name] = initial
    return resized if spec.n_agents == 1 else tensors | resized


def _select_mixer(tensors: Tensors) -> Tensors:
    """What the algorithm has besides the agents."""
    excluded = ("agents.", "target_network.", "value_normalizer.")
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(excluded)}


def _find_mismatch(tensors: Tensors, expected: Tensors) -> str | None:
    """The name of a tensor that only one of them has, or whose shapes differ."""
    shapes, expected_shapes = ({(name, x.shape) for name, x in each.items()} for each in (tensors, expected))
    return min((name for name, _ in shapes ^ expected_shapes), default=None)
