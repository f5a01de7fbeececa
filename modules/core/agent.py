"""The LightningModule from which every method derives."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from datamodules import EnvSpec, ReplayDataModule, StepContext, TrainingPhase, get_datamodule
from datamodules.envs.episode import PolicyState, Trajectory
from datamodules.phases import PhaseSchedule
from datamodules.replay.buffer import ReplayBuffer
from datamodules.replay.samplers import Sampler
from datamodules.runtime.errors import UserError
from datamodules.runtime.profiling import time_phase
from modules.acceleration.cpu_backend import use_onednn_matmul
from modules.core.acting import is_capturable, run_in_eval_mode
from modules.core.contract import validate_agent
from modules.core.ddp_strategy import SharedRun
from modules.core.metrics import Metrics, read_metrics
from modules.core.online_module import OnlineModule
from modules.core.trainer_state import advance_global_step
from modules.core.workloads import UPDATE_WORKLOAD, StepBudget, Workload
from modules.objectives.latent_rollouts import LatentRollouts
from modules.world.frame_rollouts import FrameRollouts
from modules.world.rollout_preview import StateRollouts

RandomInputs = dict[str, Any]
"""The random tensors that one update consumes, by name."""

ACTING_WARMUP_CALL_COUNT = 100
"""Calls with one evaluation batch size before its graph is captured. Most sizes occur fewer times."""


class Agent(OnlineModule):
    """A method that acts, and learns from each agent step of a :class:`~datamodules.ReplayDataModule`.

    A subclass's :meth:`update` is plain tensor code: it needs no Trainer, has fixed shapes, receives its
    random inputs as arguments, and reads no tensor value on the host.

    Args:
        spec: The observation and action spaces of the task.
        compile: Whether the hot functions of an update are compiled. ``auto`` compiles if the machine has a
            C++ compiler and the run has at least 10,000 updates.
        cuda_graph: Whether each agent step is replayed as one CUDA graph on a single GPU. ``emulate`` runs
            the same capture and checks on a CPU, slowly and uncompiled.
    """

    policy_module_names: tuple[str, ...]
    """The names of the submodules that :meth:`act` needs, which ``policy.pt`` holds."""

    needs_termination_rule: ClassVar[bool] = False
    """Whether the method must know which states of a model rollout are terminal."""

    acts_with_termination_rule: ClassVar[bool] = False
    """Whether :meth:`act` calls the termination rule without exploration, so that a saved policy needs it."""

    is_recurrent: ClassVar[bool] = False
    """Whether an action depends on the earlier observations of its episode, through ``policy_states``."""

    datamodule_class: ClassVar[type[ReplayDataModule]] = ReplayDataModule
    """The class that a run builds from its ``data`` options. Its name must end in ``DataModule``."""

    updates_per_step = 1

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "act" in vars(cls):
            cls.act = run_in_eval_mode(cls.act)  # type: ignore[method-assign]

    def __init__(
        self,
        spec: EnvSpec,
        compile: bool | Literal["auto"] = "auto",
        cuda_graph: bool | Literal["emulate"] = True,
    ) -> None:
        super().__init__(spec, compile, cuda_graph)

    def forward(self, observations: Tensor) -> Tensor:
        """Return the greedy actions for a batch of raw ``observations``, each as the start of an episode."""
        rng = torch.Generator(observations.device).manual_seed(0)  # only a planner draws from it
        if isinstance(observations.shape[0], torch.SymInt):  # an export with a dynamic batch size
            return self.act(observations, rng, False)
        return self.act(observations, rng, False, [PolicyState() for _ in range(len(observations))])

    @abstractmethod
    def act(
        self,
        observations: Tensor,
        rng: torch.Generator,
        explore: bool,
        policy_states: Sequence[PolicyState] = (),
    ) -> Tensor:
        """Return actions for raw ``observations``: for training if ``explore``, else for evaluation.

        It runs in evaluation mode without gradients. ``policy_states`` holds one dict per observation, in
        which the agent may keep that episode's tensors. It has ``previous_action`` and ``is_episode_start``.
        """

    @abstractmethod
    def make_sampler(self, replay_buffer: ReplayBuffer) -> Sampler:
        """Return the sampler of the agent's longest sequences. Learning waits until it is ready."""

    @abstractmethod
    def learn(self, step: StepContext) -> Metrics:
        """Sample the minibatches and random inputs of ``step``, and pass each pair to :meth:`run_update`."""

    def update(self, batch: Any, random_inputs: RandomInputs, is_periodic_update: bool) -> Any:
        """Take one gradient step. ``is_periodic_update`` adds the delayed work, such as a target update.

        A method that does not learn by minibatch steps implements only :meth:`learn`.
        """
        raise NotImplementedError

    def iterate_training_phases(self, warmup: int) -> Iterator[TrainingPhase]:
        """Yield the phases of learning between agent steps, in order and independently of the budget."""
        return iter(())

    def run_phase_iteration(self, step: StepContext) -> Metrics:
        """Run the iteration ``step.phase``. A checkpoint can follow any iteration."""
        raise NotImplementedError

    def count_phase_iterations(self, name: str, budget: StepBudget) -> int:
        """Return the number of iterations of all phases called ``name`` in a run with ``budget``."""
        action_repeat = self.spec.env_steps_per_action
        phases = self.iterate_training_phases(budget.warmup * action_repeat)
        schedule = PhaseSchedule(phases, (budget.warmup + budget.learning) * action_repeat)
        return schedule.count_iterations()[name]

    @abstractmethod
    def build_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        """Return the optimizers, which :meth:`update` reads from ``self.optimizers_by_name``."""

    def compute_diagnostics(
        self, trajectories: Sequence[Trajectory], rng: torch.Generator
    ) -> dict[str, float]:
        """Return metrics of the held-out ``trajectories`` of an evaluation. It is called only on states."""
        return {}

    def predict_rollouts(
        self, observations: Tensor, actions: Tensor, rng: torch.Generator
    ) -> StateRollouts | LatentRollouts | FrameRollouts | None:
        """Return the model's rollouts along an episode's T + 1 ``observations`` and T ``actions``, if any."""
        return None

    def get_batch_sizes(self) -> dict[str, int]:
        """Return the minibatch sizes that are sharded over the ranks, by option. Empty forbids DDP."""
        return {}

    def estimate_buffer_bytes(self, learning_steps: int) -> int:
        """Return the peak size of the agent's own buffers during ``learning_steps`` agent steps."""
        return 0

    def get_workloads(self) -> dict[str, Workload]:
        """Return the operations that ``benchmarks.speed`` times and ``--dry_run`` adds up, by name."""
        update = Workload(
            prepare=lambda _: self.learn,
            count_units=lambda budget: budget.learning * self.updates_per_step,
            operations_per_call=self.updates_per_step,
        )
        return {UPDATE_WORKLOAD: update}

    def validate_spaces(self, pixels: bool, discrete: bool) -> None:
        """Raise ``UserError`` unless the task's spaces match ``pixels`` and ``discrete``."""
        if (self.spec.pixels, self.spec.discrete) != (pixels, discrete):
            observation_type, action_type = (
                "images" if pixels else "states",
                "discrete" if discrete else "continuous",
            )
            raise UserError(f"{type(self).__name__} needs {observation_type} and {action_type} actions.")

    @time_phase("updates")
    def run_update(self, batch: Any, random_inputs: RandomInputs, period: int) -> Any:
        """Call :meth:`update`, accelerated. The updates 0, ``period``, 2·``period``, ... are periodic."""
        result = self.run_accelerated(self.update, batch, random_inputs, self.updates % period == 0)
        self.updates += 1
        return result

    def act_for_evaluation(
        self, observations: Tensor, rng: torch.Generator, policy_states: Sequence[PolicyState]
    ) -> Tensor:
        """Call :meth:`act` without exploration: as a graph, if it is capturable."""
        if not is_capturable(self.act):
            return self.act(observations, rng, False, policy_states)
        return self.run_evaluation_function(self.act, observations, rng, False)

    def run_evaluation_function(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Like :meth:`run_acting_function`, but capture a graph only for a frequent batch size."""
        return self.executor.run_function(
            function, *arguments, plain_kernels=True, warmup_call_count=ACTING_WARMUP_CALL_COUNT
        )

    def validate_datamodule(self, data: ReplayDataModule, world_size: int = 1) -> None:
        """Raise ``UserError`` if the agent cannot learn from ``data`` on ``world_size`` ranks."""
        validate_agent(self)
        if world_size > 1 and not self.get_batch_sizes():
            raise UserError(
                f"{type(self).__name__} has no minibatch to shard over devices. Set trainer.devices to 1."
            )
        for name, batch_size in self.get_batch_sizes().items():
            if batch_size % world_size:
                raise UserError(f"model.{name}={batch_size} is not divisible by {world_size} devices.")
        sampler = self.make_sampler(ReplayBuffer(self.spec, data.capacity, "meta"))
        sequence_length, time_limit = sampler.sequence_length, self.spec.time_limit
        if not sampler.allow_episode_crossing and time_limit and sequence_length > time_limit:
            raise UserError(
                f"model.horizon requires sequences of {sequence_length} agent steps, but the episode time "
                f"limit is {time_limit}."
            )
        if sequence_length + self.spec.frame_stack >= data.capacity:
            raise UserError(f"A sample spans {sequence_length} agent steps: raise steps or data.capacity.")

    def validate_training_settings(self, steps: int, data_options: dict[str, Any]) -> None:
        """Raise ``UserError`` if a run of ``steps`` with ``data_options`` can be built but not trained."""

    def resolve_compile_option(self, data: ReplayDataModule) -> None:
        """Resolve ``compile='auto'`` for the budget of ``data``, on the machine that will train."""
        learning_steps = (data.steps - data.warmup) // self.spec.env_steps_per_action
        schedule = PhaseSchedule(self.iterate_training_phases(data.warmup), data.steps)
        update_count = learning_steps * self.updates_per_step + schedule.iteration_count
        self.select_compilation(0 if data.is_dev_run else update_count)

    def get_policy_state_dict(self) -> dict[str, Tensor]:
        """Return the entries of the state dict that :meth:`act` needs, on the CPU."""
        return dict(self.get_cpu_state_dict(tuple(f"{name}." for name in self.policy_module_names)))

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage != "fit":
            return
        if self.trainer.world_size > 1 and not isinstance(self.trainer.strategy, SharedRun):
            raise UserError(
                "Several devices require Trainer(strategy=modules.SharedRun()). Otherwise set devices=1."
            )
        self.validate_datamodule(get_datamodule(self.trainer), self.trainer.world_size)
        self.resolve_compile_option(get_datamodule(self.trainer))

    def configure_optimizers(self) -> list[torch.optim.Optimizer]:
        """Build the optimizers and the executor. Without a Trainer, call it on the training device."""
        self.optimizers_by_name = self.build_optimizers()
        self.start_executor()
        return list(self.optimizers_by_name.values())

    def is_learning(self, step: StepContext) -> bool:
        return step.env_step >= step.warmup and self.make_sampler(step.replay_buffer).is_ready

    def write_transition(self, step: StepContext) -> None:
        """Write the transition that the DataModule has staged into the replay buffer."""
        self.executor.run_function(step.replay_buffer.write_staged, plain_kernels=True)

    def training_step(self, step: StepContext) -> dict[str, float]:
        if step.terminal and self.needs_termination_rule and self.spec.termination_rule is None:
            raise UserError(
                f"An episode terminated, but {type(self).__name__} has no termination rule for its rollouts. "
                "Set --env.termination_rule module.function."
            )
        if not (step.phase or self.is_learning(step)):
            return {}
        # The time of learning outside its nested phases counts as sampling.
        with time_phase("sampling"), use_onednn_matmul(self.device, self.uses_onednn_matmul):
            metrics = self._run_phase_step(step) if step.phase else self.run_learning_step(step)
        if names := ", ".join(name for name, value in metrics.items() if not math.isfinite(value)):
            raise FloatingPointError(f"Not finite at environment step {step.env_step}: {names}.")
        advance_global_step(self.trainer)
        return metrics

    def run_learning_step(self, step: StepContext) -> dict[str, float]:
        """Learn from ``step``, and return the metrics on the host."""
        metrics = self.learn(step)
        with time_phase("updates"):  # the host waits for a GPU's queued updates here
            return read_metrics(metrics)

    @time_phase("updates")
    def _run_phase_step(self, step: StepContext) -> dict[str, float]:
        return read_metrics(self.run_phase_iteration(step))
