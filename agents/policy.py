"""A trained team, behind PettingZoo dicts and NumPy arrays."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mafqi.agents.adapters.encoding import SEQUENCE_TYPES, encode_steps
from mafqi.agents.algorithms import Algorithm
from mafqi.agents.data.batch import Inputs
from mafqi.agents.networks.agents import Agents
from mafqi.envs import Game
from mafqi.envs.errors import InputError
from mafqi.envs.game import Array

_CHUNK_ROWS = 1 << 13


class Policy:
    """Each agent acts greedily on its own observations alone.

    Acting needs neither the algorithm nor the game. They may be a user's code, so they are made on first use.
    """

    def __init__(
        self,
        agents: Agents,
        make_algorithm: Callable[[], Algorithm] | None = None,
        make_game: Callable[[], Game | None] = lambda: None,
    ) -> None:
        self.spec, self.agents = agents.spec, agents
        self._make_algorithm, self._make_game = make_algorithm, make_game
        self._hidden_state: Tensor | None = None
        self._device = agents.normalizer.gain.device

    def __getstate__(self) -> dict[str, Any]:
        """The factories may be closures, which are neither pickled nor copied, so their results are."""
        state = vars(self) | {"_make_algorithm": None, "_make_game": partial(_identity, self._make_game())}
        return state | ({"algorithm": self.algorithm} if self._make_algorithm else {})

    @cached_property
    def algorithm(self) -> Algorithm:
        assert self._make_algorithm, "this policy can only act"
        return self._make_algorithm()

    @cached_property
    def game(self) -> Game:
        if (game := self._make_game()) is None:
            raise InputError(
                "q_total takes the states of a game. In this env, use policy.value(observations)."
            )
        return game

    def reset(self, env_indices: Any = None) -> None:
        """Clear the agents' memory at the start of an episode, or only that of some envs of `act_batch`."""
        if env_indices is None or self._hidden_state is None:
            self._hidden_state = None
            return
        is_reset = np.zeros(len(self._hidden_state), bool)
        try:
            is_reset[env_indices] = True
        except IndexError:
            raise InputError(f"env_indices={env_indices} does not index {len(is_reset)} envs.") from None
        self._hidden_state = self._hidden_state.masked_fill(self._to_tensor(is_reset)[..., None], 0)

    def act(self, observations: Any, infos: Any = None) -> Any:
        """A dict of actions for a dict of observations; a tuple for the tuple of a Gymnasium env."""
        return self.act_batch([observations], [infos])[0]

    def act_batch(self, observations: Sequence[Any], infos: Sequence[Any] | None = None) -> list[Any]:
        """`act` for several envs: the arguments and the result have one entry per env."""
        utilities, self._hidden_state, agent_indices = self._compute_step_utilities(observations, infos)
        codecs = self.spec.action_codecs
        return [
            _match_type(step, {agent: codecs[i].decode(actions[i]) for agent, i in indices.items()})
            for step, actions, indices in zip(
                observations, utilities.argmax(-1).tolist(), agent_indices, strict=True
            )
        ]

    def compute_q_values(self, observations: Any, infos: Any = None) -> Any:
        """An array for each agent: its value of each action, or -inf if masked. Call it before `act`."""
        return self.compute_q_values_batch([observations], [infos])[0]

    def compute_q_values_batch(
        self, observations: Sequence[Any], infos: Sequence[Any] | None = None
    ) -> list[Any]:
        """`compute_q_values` for several envs: the arguments and the result have one entry per env."""
        utilities, _, agent_indices = self._compute_step_utilities(observations, infos)
        normalizer, counts = self.algorithm.value_normalizer, self.spec.action_counts
        # Each agent's values are a share of the team's, unless the algorithm fits them to the whole return.
        share = 1 if hasattr(self.algorithm, "compute_agent_q") else 1 / self.spec.n_agents
        values = share * float(normalizer.shift) + (float(normalizer.scale) or 1) * utilities.astype(float)
        return [
            _match_type(step, {agent: row[i, : counts[i]] for agent, i in indices.items()})
            for step, row, indices in zip(observations, values, agent_indices, strict=True)
        ]

    def value(self, observations: Any, infos: Any = None, actions: Any = None, state: Any = None) -> float:
        """Q_tot of `actions`, by default the greedy ones, in any env. Call it before `act` on that step."""
        *arrays, (agent_indices,) = encode_steps(self.spec, [observations], [infos])
        if self.algorithm.state_encoder and self.spec.state_size:
            if state is None:
                raise InputError("This mixer reads the env's state. Pass state=env.state().")
            arrays.append(self.spec.flatten_state(state)[None])
        inputs = self._make_inputs(self._hidden_state, *arrays)
        if actions is None:
            indices = self._compute_utilities(inputs, arrays[1])[0].argmax(-1)
        else:
            indices = self._encode_actions(actions, agent_indices)
        return float(self._compute_values(inputs, indices)[0])

    def q_total(self, s: Array, a: Array) -> Array:
        """The learned Q_tot (n,) of a game's states (n, N, d) and joint actions (n, N)."""
        game = self.game
        s = game.check_states(s)
        a = game.check_actions(a, (len(s),))
        chunk_size, values = max(1, _CHUNK_ROWS // game.n_agents), [np.empty(0)]
        for start in range(0, len(s), chunk_size):
            states = s[start : start + chunk_size]
            arrays = self._copy_arrays(game.observations(states))
            inputs = self._make_inputs(None, *arrays, np.array(states).reshape(len(states), -1))
            values.append(self._compute_values(inputs, a[start : start + chunk_size]))
        return np.concatenate(values)

    def batched(self, remember: bool = True) -> Callable[..., Array]:
        """A function from flat observations (n, N, obs_dim) to action indices (n, N), as `score` takes.

        Its optional `action_mask` (n, N, action) allows no action for an absent agent.
        Recurrent agents remember from call to call, so make a new one for each batch of episodes.
        """
        hidden_state: Tensor | None = None

        def act(observations: Array, action_mask: Array | None = None) -> Array:
            nonlocal hidden_state
            arrays = self._copy_arrays(observations, action_mask)
            inputs = self._make_inputs(hidden_state if remember else None, *arrays)
            utilities, hidden_state = self._compute_utilities(inputs, arrays[1])
            actions: Array = utilities.argmax(-1)
            return actions

        return act

    def snapshot(self) -> "Policy":
        """A copy that further training does not change."""
        algorithm = copy.deepcopy(self.algorithm)
        return Policy(algorithm.agents, lambda: algorithm, self._make_game)

    def _compute_step_utilities(
        self, observations: Sequence[Any], infos: Sequence[Any] | None
    ) -> tuple[Array, Tensor | None, list[dict[Any, int]]]:
        if not (isinstance(observations, SEQUENCE_TYPES) and len(observations)):
            raise InputError(
                "observations must be a list with one entry per env, each as policy.act takes it. "
                "For stacked arrays, use policy.batched()."
            )
        infos = [None] * len(observations) if infos is None else infos
        if not (isinstance(infos, SEQUENCE_TYPES) and len(infos) == len(observations)):
            raise InputError(f"infos must be a list with one entry for each of the {len(observations)} envs.")
        *arrays, agent_indices = encode_steps(self.spec, observations, infos)
        inputs = self._make_inputs(self._hidden_state, *arrays)
        return *self._compute_utilities(inputs, arrays[1]), agent_indices

    @torch.inference_mode()
    def _compute_utilities(self, inputs: Inputs, action_mask: Array) -> tuple[Array, Tensor | None]:
        """The utilities (batch, agent, action), which are -inf where masked, and the next hidden state."""
        utilities, hidden_state = self.agents.unroll(inputs)
        return np.where(action_mask, utilities.cpu().numpy()[:, 0], -np.inf), hidden_state

    @torch.no_grad()
    def _compute_values(self, inputs: Inputs, actions: Array) -> Array:
        return self.algorithm.compute_team_q(inputs, self._to_tensor(actions.copy())).cpu().numpy()[:, 0]

    def _encode_actions(self, actions: Any, agent_indices: dict[Any, int]) -> Array:
        indices = np.zeros((1, self.spec.n_agents), np.int64)
        for agent, index in agent_indices.items():
            codec = self.spec.action_codecs[index]
            try:
                indices[0, index] = codec.encode(
                    actions[index if isinstance(actions, SEQUENCE_TYPES) else agent]
                )
            except (LookupError, TypeError, ValueError):
                raise InputError(f"actions must give {agent} an action in {codec.space}.") from None
        return indices

    def _copy_arrays(
        self, observations: Array, action_mask: Array | None = None
    ) -> tuple[Array, Array, Array]:
        """Observations, action_mask and agent_mask. Torch refuses negative strides and read-only arrays."""
        spec, observations = self.spec, np.array(observations)
        mask_shape = (*observations.shape[:1], *spec.action_mask.shape)
        mask = np.ones(mask_shape, bool) if action_mask is None else np.asarray(action_mask, bool)
        if observations.shape[1:] != (spec.n_agents, spec.observation_size) or mask.shape != mask_shape:
            raise InputError(
                f"observations must have the shape (n, {spec.n_agents}, {spec.observation_size}), not "
                f"{observations.shape}, and any action_mask (n, {spec.n_agents}, {spec.n_actions})."
            )
        mask = mask & spec.action_mask
        agent_mask: Any = mask.any(-1)
        observations[~agent_mask], mask[~agent_mask, 0] = 0, True
        return observations, mask, agent_mask

    def _make_inputs(
        self,
        hidden_state: Tensor | None,
        observations: Array,
        action_mask: Array,
        agent_mask: Array,
        state: Array | None = None,
    ) -> Inputs:
        """One step for each row of the arrays."""
        if hidden_state is not None and len(hidden_state) != len(observations):
            raise InputError(
                f"The agents remember {len(hidden_state)} envs, but got observations of {len(observations)}. "
                "Keep each env at its index in the batch, or call policy.reset()."
            )
        state = np.empty((len(observations), 0), np.float32) if state is None else state
        return Inputs(*map(self._to_tensor, (observations, action_mask, agent_mask, state)), hidden_state)  # type: ignore[call-arg]

    def _to_tensor(self, array: Array) -> Tensor:
        """With a time axis. On the CPU it shares the array's memory."""
        tensor = torch.from_numpy(array[:, None])
        return tensor if self._device.type == "cpu" else tensor.to(self._device)


def _match_type(observations: Any, values: dict[Any, Any]) -> Any:
    return tuple(values.values()) if isinstance(observations, SEQUENCE_TYPES) else values


def _identity[T](value: T) -> T:
    return value
