"""What learns. Tensors in, tensors out: no simulator, file or logger."""

from modules.algorithms.bmpo import BMPO
from modules.algorithms.cat import CAT, GAIL
from modules.algorithms.dhmbpo import DHMBPO
from modules.algorithms.dreamer import Dreamer
from modules.algorithms.mbpo import MBPO
from modules.algorithms.mlr import MLR
from modules.algorithms.pets import PETS
from modules.algorithms.pixel_sac import PixelSAC
from modules.algorithms.planet import PlaNet
from modules.algorithms.playvirtual import PlayVirtualRainbow, PlayVirtualSAC
from modules.algorithms.rainbow import Rainbow
from modules.algorithms.simple import SimPLe
from modules.algorithms.slac import SLAC
from modules.algorithms.slbo import SLBO
from modules.algorithms.spr import SPRSAC, SPRRainbow
from modules.algorithms.state_sac import StateSAC
from modules.algorithms.xqc import XQC
from modules.core.acting import mark_capturable
from modules.core.agent import Agent
from modules.core.ddp_strategy import SharedRun
from modules.core.minibatch_agent import MinibatchAgent
from modules.core.phased_agent import PhasedAgent

__all__ = [
    "BMPO",
    "CAT",
    "DHMBPO",
    "GAIL",
    "MBPO",
    "MLR",
    "PETS",
    "SLAC",
    "SLBO",
    "SPRSAC",
    "XQC",
    "Agent",
    "Dreamer",
    "MinibatchAgent",
    "PhasedAgent",
    "PixelSAC",
    "PlaNet",
    "PlayVirtualRainbow",
    "PlayVirtualSAC",
    "Rainbow",
    "SPRRainbow",
    "SharedRun",
    "SimPLe",
    "StateSAC",
    "mark_capturable",
]
