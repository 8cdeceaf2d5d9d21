"""The one interface behind which every kind of env is stepped."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from mafqi.agents.adapters.team_spec import TeamSpec
from mafqi.envs.game import Array


class TimeStep(NamedTuple):
    """What the team observes in each env, and the outcome of the step that led there.

    The tensors belong to the caller: the env never writes to them again. After a reset, `reward` is 0 and
    the flags are false. After a termination, only `reward`, the flags and `info` are meaningful.
    """

    observations: (
        Tensor  # (env, agent, feature): flattened, in spec.observation_dtype; 0 if absent or padding
    )
    action_mask: Tensor  # (env, agent, action): never all false; an absent agent has action 0 alone
    agent_mask: Tensor  # (env, agent): true for the agents that act next
    state: Tensor  # (env, feature) in spec.state_dtype; no features unless the state was requested
    reward: Tensor  # (env,) float64: the team's
    terminated: Tensor  # (env,): nothing follows, so the target does not bootstrap
    truncated: Tensor  # (env,): the episode ended, and the target bootstraps from this observation
    agent_rewards: Tensor  # (env, agent) float64: each agent's own
    info: dict[str, Tensor]  # (env,) float64: the numeric infos where an episode ended, NaN if missing


class VectorEnv(Protocol):
    """A fixed number of envs. None resets by itself, so the last observation of an episode is never lost."""

    spec: TeamSpec
    num_envs: int
    device: torch.device | str  # of the tensors that it takes and returns

    def reset(self, seed: int) -> TimeStep:
        """Reseed every env, and start an episode in each."""

    def step(self, actions: Tensor) -> TimeStep:
        """Step every env with action indices (env, agent). An absent agent's action is ignored."""

    def reset_envs(self, env_mask: Tensor) -> TimeStep:
        """Start an episode where `env_mask` is true, ended or not. The other envs keep their observations."""

    def render(self) -> Array:
        """An RGB frame of env 0."""

    def close(self) -> None: ...
