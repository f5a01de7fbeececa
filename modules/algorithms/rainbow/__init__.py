"""Rainbow, and the parts from which SPR, PlayVirtual and BBF compose it."""

from modules.algorithms.rainbow.agent import Rainbow

__all__ = ["Rainbow"]
