"""CAT, and GAIL, on which both of its stages are built."""

from modules.algorithms.cat.agent import CAT
from modules.algorithms.cat.gail import GAIL

__all__ = ["CAT", "GAIL"]
