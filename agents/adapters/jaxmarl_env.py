"""JaxMARL envs, stepped in one jitted batch."""

import contextlib
import io
import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from mafqi.agents.adapters.batched_env import BatchedSource, Observed, Outcome, import_extra
from mafqi.agents.adapters.parallel_env import describe_findings
from mafqi.agents.adapters.spaces import convert_space, format_one_line, make_unbounded_box
from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.envs.errors import InputError, make_unknown_error
from mafqi.envs.game import Array

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU
jaxmarl = import_extra("jaxmarl")

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
from jaxmarl.environments import mpe, smax  # noqa: E402

# The settings of JaxMARL's own training configs.
_SMAX_ARGUMENTS = {"see_enemy_actions": True, "walls_cause_death": True, "attack_mode": "closest"}
# This level halves the time to compile, and slows a step by about a tenth.
_COMPILER_OPTIONS = {"xla_backend_optimization_level": 1}
_sources: dict[str, BatchedSource] = {}  # keeps the compiled functions for later runs in this process


def open_source(name: str, env_args: dict[str, Any]) -> BatchedSource:
    if not jax.config.jax_compilation_cache_dir:
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        jax.config.update("jax_compilation_cache_dir", str(cache_home / "mafqi" / "jax"))
    if (key := repr((name, sorted(env_args.items())))) not in _sources:
        functions = _EnvFunctions(_make_env(name, env_args))
        notes = describe_findings(functions.get_masks is not None, functions.spec.state_size)
        notes += ["SMAX gives every ally the team's reward, so it is counted once."] * functions.is_smax
        _sources[key] = BatchedSource(
            functions.spec, partial(JaxSimulator, functions), notes, functions.is_smax
        )
    return _sources[key]


def _make_env(name: str, env_args: dict[str, Any]) -> Any:
    maps = {f"smax/{key}": scenario for key, scenario in smax.smax_env.MAP_NAME_TO_SCENARIO.items()}
    if name in maps:
        name, env_args = "HeuristicEnemySMAX", {"scenario": maps[name], **_SMAX_ARGUMENTS, **env_args}
    elif name not in jaxmarl.registered_envs:
        raise make_unknown_error("JaxMARL env", name, [*maps, *jaxmarl.registered_envs])
    try:
        return jaxmarl.make(name, **env_args)
    except (TypeError, ValueError, ImportError) as error:
        raise InputError(f"JaxMARL cannot make {name}: {format_one_line(error)}") from error


def _infer_box(value: Any, declared: Any = None) -> Space[Any]:
    """Several envs declare a shape or dtype other than the one that they return."""
    dtype = value.dtype if value.dtype.itemsize == 1 else np.dtype("float32")
    if isinstance(declared, spaces.Box) and (declared.shape, declared.dtype) == (value.shape, dtype):
        return declared
    return make_unbounded_box(value.shape, dtype)


def _stack_padded(arrays: list[Any], size: int, dtype: Any) -> Any:
    return jnp.stack([jnp.pad(array.ravel().astype(dtype), (0, size - array.size)) for array in arrays])


class _EnvFunctions:
    """The jitted functions of one env, shared by all its vector envs so that each size compiles once.

    A carry is the env's state, the action to send for each absent agent, and which agents are present.
    Results are packed into few arrays, because passing one to torch costs as much as stepping an env.
    """

    def __init__(self, env: Any) -> None:
        self.env, self.is_smax = env, isinstance(env, smax.heuristic_enemy_smax_env.EnemySMAX)
        observations, state = jax.eval_shape(env.reset, jax.random.key(0))
        if not (
            isinstance(observations, dict) and all(hasattr(observations.get(a), "shape") for a in env.agents)
        ):
            raise InputError(
                f"{env.name} is not supported: its observations are not a dict of arrays by agent."
            )
        self.spec = TeamSpec.from_spaces(
            env.agents,
            [_infer_box(observations[a], convert_space(env.observation_space(a))) for a in env.agents],
            [env.action_space(agent) for agent in env.agents],
            _infer_box(observations["world_state"]) if "world_state" in observations else None,
        )
        if not all(isinstance(space, spaces.Discrete) for space in self.spec.action_spaces):
            raise InputError(f"{env.name} is not supported: JaxMARL envs must have Discrete actions.")
        self.get_masks = getattr(env, "get_legal_moves", env.get_avail_actions)  # Hanabi has its own name
        try:
            jax.eval_shape(self.get_masks, state)
        except NotImplementedError:
            self.get_masks = None
        self.info_widths: dict[str, int] = {}  # known once `step` is traced
        self.reset = jax.jit(self._reset, static_argnums=1, compiler_options=_COMPILER_OPTIONS)
        self.step = jax.jit(self._step, compiler_options=_COMPILER_OPTIONS)

    def _reset(self, key: Any, num_envs: int) -> Any:
        return _map_over_envs(self._reset_one, key, num_envs)

    def _step(self, key: Any, carry: Any, starts: Any, start_indices: Any, actions: Any) -> Any:
        carry = _replace_rows(carry, starts, start_indices)
        return _map_over_envs(self._step_one, key, len(actions), carry, actions)

    def _reset_one(self, key: Any) -> Any:
        observations, state = self.env.reset(key)
        return self._observe(observations, state, jnp.ones(self.spec.n_agents, bool))

    def _step_one(self, key: Any, carry: Any, action_indices: Any) -> Any:
        env, (state, absent_actions, was_present) = self.env, carry
        actions = dict(zip(env.agents, jnp.where(was_present, action_indices, absent_actions), strict=True))
        observations, next_state, rewards, dones, infos = env.step_env(key, state, actions)
        info = {
            key: jnp.stack([value[agent] for agent in env.agents]) if isinstance(value, dict) else value
            for key, value in infos.items()
            if not isinstance(value, dict) or set(value) >= set(env.agents)
        }
        info = {k: jnp.float32(v) for k, v in info.items() if jnp.shape(v) in ((), (self.spec.n_agents,))}
        # JaxMARL reports a time limit as done. What would be done at step 0 as well is a termination.
        if self.is_smax:
            allies, enemies = jnp.split(next_state.state.unit_alive, [env.num_allies])
            untimed_dones = {**dones, "__all__": ~allies.any() | ~enemies.any()}
            info["success"] = allies.any() & ~enemies.any()
        else:
            untimed_dones = env.step_env(key, state.replace(step=jnp.zeros_like(state.step)), actions)[3]
        terminated = dones["__all__"] & untimed_dones["__all__"]
        is_present = ~jnp.stack([dones[agent] & untimed_dones[agent] for agent in env.agents])
        agent_rewards = jnp.stack([jnp.float32(rewards[agent]).reshape(()) for agent in env.agents])
        self.info_widths = {name: value.size for name, value in info.items()}
        outcome = jnp.hstack([agent_rewards, terminated, dones["__all__"] & ~terminated, *info.values()])
        return *self._observe(observations, next_state, is_present), outcome

    def _observe(self, observations: Any, state: Any, is_present: Any) -> Any:
        """The carry, and the fields of `Observed`, with the agent mask as the action mask's last column."""
        spec, agents = self.spec, self.env.agents
        features = _stack_padded(
            [observations[a] for a in agents], spec.observation_size, spec.observation_dtype
        )
        mask = jnp.asarray(spec.action_mask)
        if self.get_masks is not None:
            masks = self.get_masks(state)
            mask = _stack_padded([masks[agent] for agent in agents], spec.n_actions, bool)
        allowed = jnp.where((is_present & mask.any(1))[:, None], mask, jnp.arange(spec.n_actions) == 0)
        observed = (
            jnp.where(is_present[:, None], features, 0),
            jnp.column_stack([allowed, is_present]),
            observations.get("world_state", jnp.zeros(0)).ravel().astype(spec.state_dtype),
        )
        return (state, mask.argmax(1), is_present), observed


def _map_over_envs(function: Any, key: Any, num_envs: int, *arguments: Any) -> Any:
    keys = jax.random.split(key, num_envs + 1)
    # Weak types differ between a reset and a step, and each combination would be compiled.
    return keys[0], *jax.tree.map(lambda x: x.astype(x.dtype), jax.vmap(function)(keys[1:], *arguments))


def _replace_rows(carry: Any, starts: Any, indices: Any) -> Any:
    """Row i becomes row indices[i] of `starts`, unless that index is negative."""
    return jax.tree.map(lambda old, new: jax.vmap(jnp.where)(indices >= 0, new[indices], old), carry, starts)


class JaxSimulator:
    """Start states are drawn a batch at a time, and handed out as episodes end. The next step loads them."""

    def __init__(self, functions: _EnvFunctions, num_envs: int, device: torch.device) -> None:
        self._functions, self._num_envs = functions, num_envs
        self._starts: Any
        self._start_indices: Array  # for each env, the row of `_starts` that the next step loads, or -1
        # Compile now: a first step that takes this long would be reported as a hang.
        self.reset(0)
        self.step(torch.zeros((num_envs, functions.spec.n_agents), device=device))

    def reset(self, seed: int) -> Observed:
        self._key = jax.random.PRNGKey(seed % 2**32)  # a raw key, which passes faster than a typed one
        self._draw_starts()
        self._carry, self._observed, self._used_start_count = (
            self._starts,
            self._start_observed,
            self._num_envs,
        )
        return self._unpack_observed()

    def reset_envs(self, env_mask: Tensor) -> Observed:
        indices = np.flatnonzero(env_mask.cpu().numpy())
        if self._used_start_count + len(indices) > self._num_envs:
            self._carry = self._get_current_carry()
            self._draw_starts()
        start, self._used_start_count = self._used_start_count, self._used_start_count + len(indices)
        self._start_indices[indices] = range(start, self._used_start_count)
        rows = torch.as_tensor(indices, device=self._observed[0].device)
        self._observed = [
            old.index_copy(0, rows, new[start : self._used_start_count])
            for old, new in zip(self._observed, self._start_observed, strict=True)
        ]
        return self._unpack_observed()

    def step(self, actions: Tensor) -> tuple[Observed, Outcome]:
        functions, actions = self._functions, actions.int().contiguous()
        is_on_gpu = actions.is_cuda and jax.default_backend() == "gpu"
        indices = jnp.from_dlpack(actions) if is_on_gpu else actions.cpu().numpy()
        self._key, self._carry, observed, outcome = functions.step(
            self._key, self._carry, self._starts, self._start_indices, indices
        )
        self._start_indices = np.full(self._num_envs, -1, np.int32)
        self._observed = [*map(from_dlpack, observed)]
        widths = [functions.spec.n_agents, 2, *functions.info_widths.values()]
        rewards, flags, *infos = from_dlpack(outcome).split(widths, 1)
        info = {name: x.squeeze(1) for name, x in zip(functions.info_widths, infos, strict=True)}
        terminated, truncated = flags.bool().unbind(1)
        return self._unpack_observed(), Outcome(rewards, terminated, truncated, info)

    def render(self) -> Array:
        return _render(self._functions.env, jax.tree.map(lambda leaf: leaf[0], self._get_current_carry()[0]))

    def close(self) -> None:
        pass

    def _draw_starts(self) -> None:
        self._key, self._starts, observed = self._functions.reset(self._key, self._num_envs)
        self._start_observed, self._used_start_count = [*map(from_dlpack, observed)], 0
        self._start_indices = np.full(self._num_envs, -1, np.int32)

    def _get_current_carry(self) -> Any:
        has_new_starts = self._start_indices.max() >= 0
        return (
            _replace_rows(self._carry, self._starts, self._start_indices) if has_new_starts else self._carry
        )

    def _unpack_observed(self) -> Observed:
        observations, masks, state = self._observed
        return Observed(observations, masks[..., :-1], masks[..., -1], state)


def _render(env: Any, state: Any) -> Array:
    """JaxMARL has no common rendering interface."""
    from matplotlib import pyplot
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    if isinstance(env, jaxmarl.environments.OvercookedV2):
        from jaxmarl.viz.overcooked_v2_visualizer import OvercookedV2Visualizer

        return np.asarray(OvercookedV2Visualizer()._render_state(state, env.agent_view_size))
    if isinstance(env, jaxmarl.environments.Overcooked):
        from jaxmarl.viz.overcooked_visualizer import OvercookedVisualizer

        inner = slice(env.agent_view_size - 2, 2 - env.agent_view_size)
        options = {"agent_dir_idx": state.agent_dir_idx, "agent_inv": state.agent_inv, "highlight_mask": None}
        grid = np.asarray(state.maze_map[inner, inner])
        return np.asarray(OvercookedVisualizer._render_grid(grid, 32, **options))
    if isinstance(env, mpe.SimpleMPE):
        with contextlib.redirect_stdout(io.StringIO()):
            figure = mpe.MPEVisualizer(env, [state]).fig
        pyplot.close(figure)
    elif hasattr(env, "unit_type_names"):
        battle, figure = getattr(state, "state", state), Figure(figsize=(5, 5))
        attacks = dict(zip(env.agent_ids, battle.prev_attack_actions, strict=True))
        env.init_render(figure.subplots(), (None, battle, attacks), 0, int(battle.step))
        figure.axes[0].images[0].remove()  # a copy of the figure, meant for animation
    else:
        return np.asarray(env.render(state))
    canvas = FigureCanvasAgg(figure)
    canvas.draw()  # type: ignore[no-untyped-call]
    return np.asarray(canvas.buffer_rgba())[..., :3]  # type: ignore[no-untyped-call]
