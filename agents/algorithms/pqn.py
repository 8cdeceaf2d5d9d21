"""PQN-VDN (Gallici et al. 2025)."""

from typing import Any, ClassVar

from mafqi.agents.algorithms.vdn import VDN


class PQN(VDN):
    """VDN with normalized layers, fitted to the latest rollout's lambda-returns, with no target network."""

    default_settings: ClassVar[dict[str, Any]] = {
        "replay": False,
        "double_q": False,
        "layer_norm": True,
        "td_lambda": 0.65,
    }
    reference_settings: ClassVar[dict[str, Any]] = {  # those for SMAX
        "steps": 10_000_000,
        "hidden_sizes": (512, 512),
        "n_envs": 128,
        "collect_steps": 128 * 128,
        "sample_size": 128 * 128,
        "batch_size": 1024,
        "gradient_steps": 64,  # 4 epochs of 16 minibatches
        "early_share": 0.0,
        "gamma": 0.99,
        "td_lambda": 0.85,
        "optimizer": "adam",
        "learning_rate": 2.5e-4,
        "final_learning_rate_fraction": 0.0,
        "weight_decay": 0.0,
        "max_grad_norm": 1.0,
        "outlier_threshold": 1e30,
        "exploration_final_eps": 0.01,
        "exploration_fraction": 0.1,
        "exploration_temperature": 0.0,
        "greedy_share": 0.0,
        "advantage_weight": 0.0,
    }
