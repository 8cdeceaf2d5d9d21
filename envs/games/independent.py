"""independent-v0: is an additive Q* enough, when the kernel is a product rather than a sum?

Each agent's next state is its own target, y_i = s_i + step(a_i), plus noise with standard deviation 0.05.

    W_i(y) = E[V_i(s'_i) | the target of i is y]
    R(s)   = sum_i V_i(s_i) - gamma max_b W_i(s_i + step_b)

Answer: Q* = sum_i V_i(s_i) - g_i(s_i, a_i) is additive. Yet the game is not decomposable: agents that
move independently have a product kernel, and Definition 3.1 requires a mixture.
"""

from mafqi.envs.continuous import MovingGame
from mafqi.envs.game import Structure


class Independent(MovingGame):
    question = "Is an additive Q* enough, when the kernel is a product and not a sum?"
    structure = Structure(reward_additive=True, transition_additive=False, q_class="additive")
