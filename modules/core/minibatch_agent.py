"""The base class of agents whose step is one function of device tensors, and so one CUDA graph replay."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from datamodules import StepContext, ranks
from datamodules.replay.buffer import ReplayBuffer
from datamodules.runtime.profiling import time_phase
from modules.core.acting import is_capturable
from modules.core.agent import Agent
from modules.core.metrics import Metrics, pack_metrics, read_metrics

Generators = dict[str, torch.Generator]
"""The random number generators of one agent step, by purpose."""


class MinibatchAgent(Agent):
    """An agent that learns from minibatches of fixed shapes on every step.

    :meth:`prepare_step` does the host's work. Then one function stores the transition, calls
    :meth:`run_updates` and selects the next action, which the host reads together with the metrics.
    A subclass that overrides ``learn``, ``act`` or ``training_step`` has its override called on every step.
    """

    generator_purposes: ClassVar[tuple[str, ...]] = ("sample", "update")
    """The keys of the ``generators`` that :meth:`run_updates` receives."""

    def prepare_step(self, step: StepContext) -> Metrics:
        """Set scheduled tensors in place, and do any work that a graph cannot capture."""
        return {}

    def get_periodic_flags(self) -> tuple[bool, ...]:
        """Return the ``is_periodic_update`` argument of each update of the next step."""
        return (True,) * self.updates_per_step

    def run_updates(
        self, replay_buffer: ReplayBuffer, generators: Generators, periodic_flags: Sequence[bool]
    ) -> Metrics:
        """Run one update per flag, and return the last one's metrics. It follows the rules of an update."""
        for is_periodic in periodic_flags:
            metrics = self.sample_and_update(replay_buffer, generators, is_periodic)
        return metrics

    def sample_and_update(
        self, replay_buffer: ReplayBuffer, generators: Generators, is_periodic: bool
    ) -> Metrics:
        """Sample a minibatch and its random inputs, and call :meth:`update`.

        An agent that samples all of a step's minibatches at once overrides :meth:`run_updates` instead.
        """
        raise NotImplementedError

    def learn(self, step: StepContext) -> Metrics:
        return self.prepare_step(step) | self.learn_from_minibatches(step)

    def learn_from_minibatches(self, step: StepContext) -> Metrics:
        """Run the updates of ``step``, without :meth:`prepare_step`."""
        names, values = self._run_device_step(step, writes_transition=False, act_rng=None)
        return dict(zip(names, values.unbind(), strict=True))

    def write_transition(self, step: StepContext) -> None:
        if not (self._has_fused_step() and self.is_learning(step)):
            super().write_transition(step)

    def run_learning_step(self, step: StepContext) -> dict[str, float]:
        if not self._has_fused_step():
            return super().run_learning_step(step)
        metrics = read_metrics(self.prepare_step(step))
        next_step = step._replace(env_step=step.env_step + self.spec.env_steps_per_action)
        act_rng = next_step.make_generator("act") if ranks.get_rank() == 0 else None
        with time_phase("updates"):
            names, outputs = self._run_device_step(step, writes_transition=True, act_rng=act_rng)
            values = outputs.cpu().numpy()  # the step's only synchronization
        if act_rng is not None and step.set_next_action is not None:
            action = values[len(names) :]
            step.set_next_action(
                action[0].astype("int64") if self.spec.discrete else action.astype("float32")
            )
        return metrics | dict(zip(names, values, strict=False))

    def _has_fused_step(self) -> bool:
        overrides = [
            getattr(getattr(self, name), "__func__", None) is not getattr(MinibatchAgent, name)
            for name in ("learn", "training_step")
        ]
        return is_capturable(self.act) and not any(overrides)

    def _run_device_step(
        self, step: StepContext, writes_transition: bool, act_rng: torch.Generator | None
    ) -> tuple[tuple[str, ...], Tensor]:
        generators = {purpose: step.make_generator(purpose) for purpose in self.generator_purposes}
        periodic_flags = self.get_periodic_flags()
        outputs = self.executor.run_function(
            self._agent_step, step.replay_buffer, generators, periodic_flags, writes_transition, act_rng
        )
        self._host_update_count += len(periodic_flags)
        return outputs

    def _agent_step(
        self,
        replay_buffer: ReplayBuffer,
        generators: Generators,
        periodic_flags: Sequence[bool],
        writes_transition: bool,
        act_rng: torch.Generator | None,
    ) -> tuple[tuple[str, ...], Tensor]:
        """Return the metrics' names, and one vector of their values followed by the next action."""
        if writes_transition:
            replay_buffer.write_staged()
        metrics = self.run_updates(replay_buffer, generators, periodic_flags)
        self.device_update_count.add_(len(periodic_flags))
        values = pack_metrics(metrics)
        if act_rng is not None:
            with time_phase("acting"):
                observations = replay_buffer.gather_observations(replay_buffer.device_write_count - 1)
                actions = self.run_acting_function(self.act, observations, act_rng, True)
                values = torch.cat([values, actions.flatten().to(values.dtype)])
        return tuple(metrics), values
