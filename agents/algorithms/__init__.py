"""One algorithm per module: its mixer, and its targets and loss where they are not the usual ones."""

from mafqi.agents.algorithms.base import Algorithm, Mixer
from mafqi.agents.algorithms.hysteretic_qplex import HystereticQPLEX
from mafqi.agents.algorithms.iql import IQL
from mafqi.agents.algorithms.ow_qmix import OWQMIX
from mafqi.agents.algorithms.pqn import PQN
from mafqi.agents.algorithms.qfix import QFIX
from mafqi.agents.algorithms.qmix import QMIX
from mafqi.agents.algorithms.qplex import QPLEX
from mafqi.agents.algorithms.qtran import QTRAN
from mafqi.agents.algorithms.vdn import VDN

__all__ = [
    "ALGORITHMS",
    "IQL",
    "OWQMIX",
    "PQN",
    "QFIX",
    "QMIX",
    "QPLEX",
    "QTRAN",
    "VDN",
    "Algorithm",
    "HystereticQPLEX",
]

ALGORITHMS: dict[str, type[Mixer] | type[Algorithm]] = {
    "vdn": VDN,
    "qmix": QMIX,
    "qplex": QPLEX,
    "iql": IQL,
    "ow-qmix": OWQMIX,
    "qtran": QTRAN,
    "qfix": QFIX,
    "pqn": PQN,
    "hysteretic-qplex": HystereticQPLEX,
}
