"""BMPO: MBPO with bidirectional rollouts (Lai et al., arXiv 2007.01995)."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from datamodules import EnvSpec, ranks
from datamodules.envs.episode import PolicyState
from datamodules.replay.batches import TransitionBatch
from datamodules.replay.buffer import ReplayBuffer
from datamodules.replay.samplers import Sampler
from datamodules.runtime.errors import validate_range
from modules.algorithms.mbpo import MBPO
from modules.core.acting import mark_capturable
from modules.core.metrics import Metrics
from modules.core.minibatch_agent import Generators
from modules.core.schedules import LinearSchedule, ScheduleSetting
from modules.core.workloads import Workload
from modules.world.backward_policy import BackwardLoss, BackwardPolicy
from modules.world.ensemble import Ensemble
from modules.world.gaussian import sample_truncated_normal
from modules.world.inference import estimate_values, select_actions
from modules.world.planners import plan_random_shooting
from modules.world.rollouts import generate_rollout_steps, sample_start_states
from modules.world.simulator import EnsembleSimulator
from modules.world.workloads import make_plan_workload


class BMPO(MBPO):
    """Generates backward and forward rollouts from high-value states, and collects experience with MPC.

    Args:
        backward_length: The length of a backward rollout (k1), rounded down: a number, or the schedule
            [e0, e1, y0, y1].
        backward_scale: A multiplier of the rounded backward length, for ablations. The product is rounded up.
        beta: The inverse temperature β, a number or a schedule. Start states are sampled with probability
            proportional to exp(β·(V + V_target)).
        mpc_horizon: The planning horizon of MPC (H). 0 disables MPC, and actions are sampled from the policy.
        mpc_candidates: The number of candidate first actions of MPC (N).
        mpc_noise: Whether MPC samples the model's Gaussians. Otherwise it uses their means.
        backward_loss: The backward policy's loss: ``likelihood`` or ``gan``.
        backward_std: The σ with which the backward policy is sampled. None uses the learned σ.
        backward_window: The number of most recent transitions on which the backward policy trains.
        keep_fallen_starts: Whether backward rollouts store transitions that start in a terminal state.
    """

    generator_purposes = (*MBPO.generator_purposes, "backward policy")

    def __init__(
        self,
        spec: EnvSpec,
        backward_length: ScheduleSetting = 1,
        backward_scale: float = 1.0,
        beta: ScheduleSetting = 0.01,
        mpc_horizon: int = 6,
        mpc_candidates: int = 1000,
        mpc_noise: bool = True,
        backward_loss: BackwardLoss = "likelihood",
        backward_std: float | None = 0.1,
        backward_window: int = 10_000,
        keep_fallen_starts: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        length_schedule = LinearSchedule.from_setting("backward_length", backward_length)
        self.beta_schedule = LinearSchedule.from_setting("beta", beta)
        validate_range(0, 1000, backward_scale=backward_scale)
        validate_range(0, mpc_horizon=mpc_horizon, backward_std=backward_std)
        validate_range(1, mpc_candidates=mpc_candidates, backward_window=backward_window)
        self.backward_window, self.keep_fallen_starts = backward_window, keep_fallen_starts
        self.mpc_horizon, self.mpc_candidates, self.mpc_noise = mpc_horizon, mpc_candidates, mpc_noise

        self.backward_policy = None
        if backward_scale and length_schedule.max_value >= 1:
            self.length_schedules["backward"] = (length_schedule, backward_scale)
            sizes, settings = (self.state_dim, spec.actions), self.ensembles["forward_model"].settings
            self.ensembles["backward_model"] = Ensemble(*sizes, settings, backward=True)
            self.backward_policy = BackwardPolicy(*sizes, self.hidden_dim, backward_loss, backward_std)

    @mark_capturable
    def act(
        self,
        observations: Tensor,
        rng: torch.Generator,
        explore: bool,
        policy_states: Sequence[PolicyState] = (),
    ) -> Tensor:
        """Use MPC if ``explore`` is set. Evaluation uses the policy alone."""
        if explore and self.mpc_horizon and self.is_fitted:
            states = observations.to(self.log_alpha.dtype)
            actions = [self.run_acting_function(self.plan_action, state, rng) for state in states]
            return torch.stack(actions).float()
        return super().act(observations, rng, explore)

    def run_updates(
        self, replay_buffer: ReplayBuffer, generators: Generators, periodic_flags: Sequence[bool]
    ) -> Metrics:
        """Update SAC, and then π̃. At each refit, :meth:`prepare_step` calls :meth:`generate_rollouts`."""
        metrics = super().run_updates(replay_buffer, generators, periodic_flags)
        return metrics | self.update_backward_policy(replay_buffer, generators["backward policy"])

    def generate_rollouts(
        self, start_states: Tensor, epoch: int, rng: torch.Generator, metrics: Metrics
    ) -> Iterator[TransitionBatch]:
        """Resample ``start_states`` by value, then yield k1 steps backward with π̃ and k2 forward with π."""
        if beta := self.beta_schedule.get_value(epoch):
            online_values = estimate_values(self.actor, self.critic, start_states, rng)
            target_values = estimate_values(self.actor, self.target_critic, start_states, rng)
            indices, metrics["beta"] = sample_start_states(online_values + target_values, beta, rng)
            start_states = start_states[indices]
        yield from self.generate_backward_rollouts(start_states, epoch, rng, metrics)
        yield from super().generate_rollouts(start_states, epoch, rng, metrics)

    def generate_backward_rollouts(
        self, start_states: Tensor, epoch: int, rng: torch.Generator, metrics: Metrics
    ) -> Iterator[TransitionBatch]:
        """Yield each backward step, and add the fraction of terminal predicted states to ``metrics``."""
        length = self.get_rollout_length("backward", epoch)
        if self.backward_policy is None or not length:
            return
        policy = partial(self.backward_policy.sample, rng=rng)
        simulator = EnsembleSimulator(self.ensembles["backward_model"], rng)
        terminal_masks = []
        for transitions in generate_rollout_steps(
            start_states, length, policy, simulator.step, self.spec.is_terminal, self.discount, backward=True
        ):
            starts_terminal = self.spec.is_terminal(transitions.observation)
            terminal_masks.append(starts_terminal)
            if self.keep_fallen_starts:
                yield transitions
            else:
                yield TransitionBatch(*(field[~starts_terminal] for field in transitions))
        metrics["rollouts/fallen_starts"] = torch.cat(terminal_masks).to(start_states.dtype).mean()

    def plan_action(self, state: Tensor, rng: torch.Generator) -> Tensor:
        """Run MPC from ``state``, [O]: sample first actions from π, and continue each with π's mean."""
        return plan_random_shooting(
            state,
            candidates=select_actions(self.actor, state[None], rng, self.mpc_candidates),
            policy=partial(select_actions, self.actor),
            horizon=self.mpc_horizon,
            dynamics=EnsembleSimulator(self.ensembles["forward_model"], rng, self.mpc_noise).step,
            is_terminal=self.spec.is_terminal,
            discount=self.discount,
            value_function=partial(estimate_values, self.actor, self.target_critic, rng=rng),
        )

    def update_backward_policy(self, replay_buffer: ReplayBuffer, rng: torch.Generator) -> Metrics:
        """Take one step of π̃ on a minibatch of the last ``backward_window`` transitions."""
        if self.backward_policy is None:
            return {}
        sampler = Sampler(replay_buffer, recent_count=self.backward_window)
        start_indices = ranks.get_local_shard(sampler.sample_indices(self.batch_size, rng))
        batch = self.gather_real_transitions(replay_buffer, start_indices)
        noise = ranks.get_local_shard(sample_truncated_normal((self.batch_size, self.spec.actions), rng))
        return self.backward_policy.update(
            batch.next_observation, batch.action, noise, self.optimizers_by_name
        )

    def build_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        optimizers = super().build_optimizers()
        if self.backward_policy is not None:
            optimizers |= self.backward_policy.build_optimizers(self.device, self.learning_rate)
        return optimizers

    def get_workloads(self) -> dict[str, Workload]:
        """Add MPC, whose unit of work is one step of its horizon."""
        plan_workload = make_plan_workload(
            list(self.ensembles.values()),
            self.act,
            count_units=lambda budget: budget.learning * self.mpc_horizon,
            units_per_operation=max(1, self.mpc_horizon),
        )
        return super().get_workloads() | {"plan": plan_workload}
