"""Every setting of a run. One dataclass defines the flags, the TOML keys, the defaults and the help.

To add a setting, add a field with its docstring. Its optional metadata is:

- runtime: it does not affect the results;
- resumable: `--resume` may change it;
- choices: the built-in names, accepted in any letter case;
- code, path: it may instead name the user's code, or a file or directory, in the given form.
"""

import re
from dataclasses import Field, InitVar, asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from msgspec import Meta
from tyro.conf import Suppress

from mafqi.config import parsing, usercode
from mafqi.envs.errors import make_unknown_error

ALGOS = ("vdn", "qmix", "qplex", "iql", "ow-qmix", "qtran", "qfix", "pqn", "hysteretic-qplex")
NETWORKS = ("mlp", "gru", "cnn", "attention", "sparse", "two-layer")
_RESUMABLE = {"resumable": True}
_RUNTIME = {"runtime": True, "resumable": True}

Count = Annotated[int, Meta(ge=1, le=10**12)]
Natural = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]
Width = Annotated[int, Meta(ge=1, le=8192)]


@dataclass(frozen=True)
class Config:
    """Train a team of agents. A setting left at None is derived from the env and saved with the run."""

    env: str = field(default="", metadata={"code": "FILE.py:FACTORY"})
    """A suite id (`mafqi list`), MODULE:REGISTRY-ID, FILE.py:FACTORY or MODULE:FACTORY. A log needs none."""
    algo: str = field(default="vdn", metadata={"choices": ALGOS, "code": "FILE.py:Class"})
    """vdn, qmix, qplex, iql, ow-qmix, qtran, qfix, pqn, hysteretic-qplex, or your own as FILE.py:Class."""
    steps: Count | None = field(default=None, metadata=_RESUMABLE)
    """Steps of the whole team: 200,000; in games 1,000,000, or 5,000,000 in a classic with uniform data."""
    seed: Natural = 0
    """Seeds the weights, the exploration, the sampling and the env."""
    gamma: Fraction | None = None
    """The discount: the game's own, which this also sets; else 0.9 to 0.999, by the episodes' length."""
    data: str = field(default="replay", metadata={"choices": ("replay", "uniform"), "path": "FILE.npz"})
    """replay (a replay buffer), uniform (Algorithm 1's fresh samples; games only), or a logged FILE.npz."""
    network: str | None = field(default=None, metadata={"choices": NETWORKS, "code": "FILE.py:Class"})
    """mlp (cnn for images), gru, cnn, attention, the paper's sparse or two-layer, or FILE.py:Class."""
    preset: str | None = field(default=None, metadata={"choices": ("reference",)})
    """reference: the algorithm's published architecture and training recipe, in place of the defaults."""
    init_from: str | None = field(default=None, metadata={"path": "RUN"})
    """A run directory whose weights the new run starts from."""
    run_dir: str | None = field(default=None, metadata={"runtime": True})
    """The run directory to create; by default a new one under runs/."""
    device: str = field(default="auto", metadata={**_RUNTIME, "choices": ("auto", "cpu", "cuda")})
    """cpu, cuda, or auto, which takes a GPU only for large networks."""

    hidden_sizes: Annotated[tuple[Width, ...], Meta(min_length=1, max_length=32)] | None = None
    """Layer widths: 64 64 64; 64 64 in games; from 48 features, 64 64, or 128 128 from 400,000 steps."""
    share: bool | None = None
    """One network for all agents: true if their spaces are equal and the network takes their index."""
    layer_norm: bool | None = None
    """Normalize the MLP's hidden layers by their root mean square: true for 48 or more features."""
    convolutional_state: bool | None = None
    """Encode the state with convolutions before the mixer reads it: true if the state has an image."""
    downscale_images: bool | None = None
    """Store byte images with a side over 128 at the size that cnn reads: true for cnn."""
    input_clip: Positive = 10.0
    """Standardized observations and states are clipped to this magnitude."""
    sparsity: Count = 2000
    """Maximum number of non-zero weights per agent in the sparse network."""
    path_norm: Positive = 100.0
    """Largest path norm per action in the two-layer network."""

    collect_steps: Annotated[int, Meta(ge=1, le=10**8)] | None = None
    """New steps per iteration, at most 10,000: for 100 iterations in games, else 100 to 600."""
    gradient_steps: Annotated[int, Meta(ge=1, le=10**5)] | None = None
    """Updates per iteration: one per 10 new steps (16 in games), from 16 to 40 (100 with uniform data)."""
    batch_size: Annotated[int, Meta(ge=1, le=10**6)] | None = None
    """Transitions per update: 256, 512 from 2,500 new steps per iteration, or what fits in 3 MB."""
    sample_size: Annotated[int, Meta(ge=1, le=10**8)] | None = None
    """Transitions that an iteration draws: as many as its updates take. Uniform data fits all its own."""
    early_share: Fraction | None = None
    """Fraction of the sample from episodes' first 5 steps: 0.3 in games, which start anywhere, else 0."""
    buffer_size: Count | None = None
    """Rows for replay: 700,000 in games, else 300,000, or what fits in 2 GB. An episode takes length + 1."""
    replay: bool | None = None
    """Sample from the whole buffer: true. If false, an iteration fits only the steps that it collected."""
    optimizer: str | None = field(default=None, metadata={"choices": ("soap", "adam", "rmsprop")})
    """soap (Adam in the gradients' eigenbasis), adam or rmsprop: soap, but adam for the paper's networks."""
    weight_decay: Annotated[float, Meta(ge=0, le=10)] | None = None
    """Decoupled decay of weight matrices: 0 in games, else 0.2."""
    learning_rate: Positive | None = None
    """0.006 on replay in games; 0.01 with a reward at every step, else 0.003; normalized, 0.007 or 0.004."""
    max_grad_norm: Annotated[float, Meta(ge=0, le=1e30)] | None = None
    """Gradients are clipped to this norm: 0, which disables clipping."""
    outlier_threshold: Positive | None = None
    """Errors beyond this many units of the value scale weigh linearly (Huber): 10. 1e30 is least squares."""
    final_learning_rate_fraction: Fraction | None = None
    """The learning rate decays linearly to this fraction of its initial value: 0.01."""
    warmup_fraction: Fraction | None = None
    """The fraction of the run over which the learning rate rises from 0: 0, or 0.5 with --init-from."""
    exploration_initial_eps: Fraction | None = None
    """Each agent's probability of a random action at the start: 1."""
    exploration_final_eps: Fraction | None = None
    """That probability falls linearly to this: 0.1 in games, else 0.05, or down to 0.02 in larger teams."""
    exploration_fraction: Annotated[float, Meta(gt=0, le=1)] | None = None
    """The fraction of the run over which it falls: 0.5 in games, else 0.15, or 0.25 with rare rewards."""
    exploration_temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    """Of a softmax over the utilities, falling to 0 in the run: 0 (greedy), or 0.05 with rare rewards."""
    greedy_share: Fraction | None = None
    """No agent explores in a step with probability epsilon times this: 0."""
    td_lambda: Fraction | None = None
    """Lambda of the targets: 0, which is one-step, in games and on logs; else up to 0.9, by gamma."""
    advantage_weight: Annotated[float, Meta(ge=0, lt=1)] | None = None
    """Targets add this times the action's advantage, which widens gaps: 0, or 0.5 with rare rewards."""
    bootstrap_truncation: bool | None = None
    """Bootstrap at the env's time limit: true, unless the agents observe the time."""
    double_q: bool | None = None
    """Value the greedy actions with the iterate before the one that chose them: false."""
    target_update_interval: Count | None = None
    """Iterations between updates of the target network that --double-q uses: 1."""
    conservatism: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    """Weight of the penalty on actions that a log does not support: by its coverage. 0 disables it."""
    sequence_length: Count | None = None
    """Maximum number of steps that a GRU backpropagates through: 32."""

    team_reward: str | None = field(default=None, metadata={"choices": ("sum", "mean")})
    """sum or mean of the agents' rewards: sum in outside envs. A game has one reward already."""
    team: str | None = None
    """A glob of the agents that learn, such as 'adversary_*'; by default all agents."""
    others: str = field(
        default="random", metadata={"choices": ("random",), "code": "FILE.py:function", "path": "RUN"}
    )
    """The policy of the agents outside --team: random, a run directory, or FILE.py:function."""
    episode_limit: Annotated[int, Meta(ge=1, le=10**9)] = 100_000
    """Outside envs are truncated after this many steps."""
    n_envs: Annotated[int, Meta(ge=1, le=65_536)] | None = None
    """Parallel envs: one per 20 new steps, from 20 to 64, or to 500 if the env is batched."""
    workers: Annotated[int, Meta(ge=0, le=1024)] | None = field(default=None, metadata=_RUNTIME)
    """Processes that step an outside env: up to one per core, if the env is slow. Results are the same."""
    threads: Annotated[int, Meta(ge=1, le=1024)] = field(default=1, metadata=_RUNTIME)
    """Torch threads. More help only with large networks on idle cores."""

    eval_every: Count | None = field(default=None, metadata=_RESUMABLE)
    """Steps between evaluations: a tenth of the run."""
    eval_episodes: Annotated[int, Meta(ge=1, le=10**6)] | None = field(default=None, metadata=_RESUMABLE)
    """Episodes per evaluation: 256 in games, else 20, or fewer if they are very long."""
    final_eval_episodes: Annotated[int, Meta(ge=1, le=10**6)] | None = field(
        default=None, metadata=_RESUMABLE
    )
    """Episodes of the last evaluation: --eval-episodes if given, else what fits in a tenth of the run."""
    log_every: Count | None = field(default=None, metadata=_RUNTIME)
    """Steps between TensorBoard points: a hundredth of the run."""
    checkpoint_seconds: Annotated[float, Meta(ge=0)] = field(default=60.0, metadata=_RUNTIME)
    """Time between checkpoints."""

    algo_args: Suppress[dict[str, Any]] = field(default_factory=dict)
    """Keyword arguments of the algorithm (--algo-arg)."""
    network_args: Suppress[dict[str, Any]] = field(default_factory=dict)
    """Keyword arguments of the network (--network-arg)."""
    env_args: Suppress[dict[str, Any]] = field(default_factory=dict)
    """Keyword arguments of the env (--env-arg)."""

    # Not a setting: an InitVar survives `replace`, but stays out of `asdict`, `fields` and comparisons.
    derived: InitVar[Suppress[Any]] = None

    def __post_init__(self, derived: Any) -> None:
        for name, setting in _FIELDS.items():
            object.__setattr__(self, name, _validate_field(setting, getattr(self, name)))
        object.__setattr__(
            self, "derived", parsing.validate_setting("derived", derived, dict[str, str] | None)
        )

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "Config":
        for name in settings:
            if name not in (*_FIELDS, "derived"):
                raise make_unknown_error("setting", name, _FIELDS)
        return cls(**settings)

    def to_dict(self) -> dict[str, Any]:
        """The inverse of `of`: the settings, and the record of which ones were derived."""
        return {"derived": vars(self)["derived"], **asdict(self)}

    def to_toml(self) -> str:
        """Omits `run_dir`, so that the file repeats the run in a new directory."""
        return parsing.format_toml(self.to_dict() | {"run_dir": None})

    def get_paths(self) -> dict[str, Path]:
        """The settings that name a dataset or another run."""
        values = {name: getattr(self, name) for name in REFERENCE_FIELDS}
        return {name: Path(value) for name, value in values.items() if _is_path(_FIELDS[name], value)}

    def get_code_references(self) -> dict[str, str]:
        """The settings of the form FILE.py:name or module:name."""
        values = {name: getattr(self, name) for name in REFERENCE_FIELDS if name not in self.get_paths()}
        return {name: value for name, value in values.items() if value and ":" in value}

    def resolve_paths(self) -> "Config":
        """Make every reference to a file absolute."""
        changes: dict[str, Any] = {name: path.resolve() for name, path in self.get_paths().items()}
        changes |= {name: usercode.resolve_reference(v) for name, v in self.get_code_references().items()}
        return replace(self, **changes)


def _validate_field(setting: Field[Any], value: Any) -> Any:
    name, metadata = setting.name, setting.metadata
    value = parsing.validate_setting(name, value, _TYPES[name])
    if not isinstance(value, str):
        return value
    choices = metadata.get("choices", ())
    if value.lower() in choices:
        return value.lower()
    if name == "run_dir" or _is_path(setting, value) or ("code" in metadata and ":" in value):
        return parsing.expand_home(value)
    if choices:
        forms = [metadata[key] for key in ("code", "path") if key in metadata]
        raise make_unknown_error("algorithm" if name == "algo" else name, value, [*choices, *forms])
    return value


def _is_path(setting: Field[Any], value: str | None) -> bool:
    metadata = setting.metadata
    if not value or "path" not in metadata or value in metadata.get("choices", ()):
        return False
    is_code = "code" in metadata and re.search(r":[^\W\d]\w*$", value)
    return not is_code and value.lower().endswith(Path(metadata["path"]).suffix)


_FIELDS = {setting.name: setting for setting in fields(Config)}
_TYPES = get_type_hints(Config, include_extras=True)

RUNTIME_FIELDS = tuple(name for name, setting in _FIELDS.items() if "runtime" in setting.metadata)
REFERENCE_FIELDS = tuple(
    name for name, setting in _FIELDS.items() if {"code", "path"} & set(setting.metadata)
)
# A reference may change on resume only to a new location: the fingerprint checks its contents.
RESUMABLE_FIELDS = (*(name for name, f in _FIELDS.items() if "resumable" in f.metadata), *REFERENCE_FIELDS)
ARGUMENT_FIELDS = tuple(name for name, setting in _FIELDS.items() if setting.default_factory is dict)
