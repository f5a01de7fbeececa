"""PlayVirtual: SPR, plus cycle consistency over virtual trajectories (Yu et al., arXiv 2106.04152)."""

from typing import Any

from datamodules import EnvSpec
from datamodules.runtime.errors import validate_range
from modules.algorithms.spr import SPRSAC, SPRRainbow
from modules.objectives import Cycle, CycleMetric


class PlayVirtualSAC(SPRSAC):
    """PlayVirtual for continuous control.

    Args:
        horizon: The number of predicted steps, and of steps per direction of a cycle (K). 0 disables both.
        virtual_trajectories: The number of cycles per real state (M). 0 disables the cycle loss.
        cycle_weight: The constant coefficient λ_cyc. None is the paper's warm-up.
        cycle_metric: The space in which the reconstructed latent is compared with the initial one.
        cycle_trains_forward_model: Whether the cycle loss trains the forward model. False is PlayVirtual-ND.
        shared_cycle_target: Whether the M cycles of a state share one augmented target, which is cheaper.
    """

    def __init__(
        self,
        spec: EnvSpec,
        horizon: int = 6,
        virtual_trajectories: int = 10,
        cycle_weight: float | None = None,
        cycle_metric: CycleMetric = "projection",
        cycle_trains_forward_model: bool = True,
        shared_cycle_target: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, horizon=horizon, **kwargs)
        cycle = Cycle(
            horizon,
            virtual_trajectories,
            cycle_weight,
            cycle_metric,
            cycle_trains_forward_model,
            shared_cycle_target,
        )
        self.add_objectives({"cycle": cycle})


class PlayVirtualRainbow(SPRRainbow):
    """PlayVirtual for discrete control.

    Args:
        horizon: The number of predicted steps, and of steps per direction of a cycle (K). 0 disables both.
        virtual_trajectories: The number of cycles per real state (M). 0 disables the cycle loss, and None
            uses ``trajectories_per_action``.
        trajectories_per_action: M is this value times the number of actions, rounded down.
        cycle_weight: The constant coefficient λ_cyc. None is the paper's warm-up.
        cycle_metric: The space in which the reconstructed latent is compared with the initial one.
        cycle_trains_forward_model: Whether the cycle loss trains the forward model. False is PlayVirtual-ND.
        shared_cycle_target: Whether the M cycles of a state share one augmented target, which is cheaper.
    """

    def __init__(
        self,
        spec: EnvSpec,
        horizon: int = 9,
        virtual_trajectories: int | None = None,
        trajectories_per_action: float = 2.0,
        cycle_weight: float | None = None,
        cycle_metric: CycleMetric = "projection",
        cycle_trains_forward_model: bool = True,
        shared_cycle_target: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, horizon=horizon, **kwargs)
        validate_range(0, trajectories_per_action=trajectories_per_action)
        if virtual_trajectories is None:
            virtual_trajectories = int(trajectories_per_action * spec.actions)
        cycle = Cycle(
            horizon,
            virtual_trajectories,
            cycle_weight,
            cycle_metric,
            cycle_trains_forward_model,
            shared_cycle_target,
        )
        self.add_objectives({"cycle": cycle})
