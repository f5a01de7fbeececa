"""The warm-up schedule of the cycle loss weight."""

from lightning import Callback, LightningModule, Trainer

from datamodules.runtime.errors import validate_range
from modules.core.schedules import GaussianRamp
from modules.objectives import Objective


class CycleWarmup(Callback):
    """Sets λ_cyc(i) = peak · exp(−5 · (1 − (i + 1)/steps)²), and ``peak`` from ``steps`` on.

    It replaces the default schedule, which has the default arguments, of each objective without a weight.

    Args:
        steps: The length of the warm-up in environment steps, counted from the start of the run.
        peak: The weight at the end of the warm-up.
    """

    def __init__(self, steps: int = GaussianRamp.steps, peak: float = GaussianRamp.peak) -> None:
        validate_range(1, steps=steps)
        validate_range(0, peak=peak)
        self.steps, self.peak = steps, peak

    def compute_weight(self, env_step: int) -> float:
        """Return λ_cyc at ``env_step``."""
        return GaussianRamp(self.steps, self.peak).get_value(env_step)

    def attach_agent(self, agent: LightningModule) -> None:
        """Replace the schedule of the scheduled objectives of ``agent``, and set their weights for step 0."""
        self.objectives = [
            module for module in agent.modules() if isinstance(module, Objective) and module.weight_schedule
        ]
        for objective in self.objectives:
            objective.weight_schedule = self.compute_weight
        self.set_step(0)

    def set_step(self, env_step: int) -> None:
        """Set the weights for ``env_step``. Under a Trainer, the agent does so before every step."""
        for objective in self.objectives:
            objective.set_step(env_step)

    def on_train_start(self, trainer: Trainer, agent: LightningModule) -> None:
        self.attach_agent(agent)
