"""XQC: SAC with well-conditioned critics (Palenicek et al., arXiv 2509.25174)."""

from modules.algorithms.xqc.agent import XQC

__all__ = ["XQC"]
