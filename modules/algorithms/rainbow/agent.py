"""Rainbow: distributional, dueling, double, noisy, n-step and prioritised Q-learning."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from datamodules import EnvSpec, StepContext
from datamodules.envs.episode import PolicyState
from datamodules.runtime.errors import UserError, validate_range
from modules.algorithms.rainbow.annealing import Annealing
from modules.algorithms.rainbow.learner import RainbowLearner
from modules.algorithms.rainbow.optimizer import make_optimizer, zero_optimizer_state_
from modules.algorithms.rainbow.priorities import Priorities
from modules.algorithms.rainbow.representation import (
    Architecture,
    make_feature_network,
    make_representation,
    make_shift_augmentation,
)
from modules.algorithms.rainbow.resets import Resets
from modules.core.acting import mark_capturable, run_in_eval_mode
from modules.core.metrics import Metrics
from modules.core.optimization import make_frozen_copy
from modules.core.schedules import LinearSchedule
from modules.networks.custom_encoder import Encoder, warn_about_replaced_options
from modules.networks.encoders import FeatureMapEncoder
from modules.networks.heads.dueling import Dueling, DuelingHead
from modules.networks.heads.returns import CategoricalReturn, ScalarReturn


class Rainbow(RainbowLearner):
    """Rainbow on augmented frames, as SPR, PlayVirtual and BBF use it. Each component can be disabled.

    On vector observations, the encoder is an MLP and there is no augmentation.

    Args:
        batch_size: The number of transitions in a minibatch (B).
        updates_per_step: The number of updates per agent step.
        learning_rate: Adam's learning rate, for all networks.
        discount: The discount γ.
        return_steps: The length n of the n-step return.
        filters: The number of channels of each convolution, or the width of each layer of the MLP.
        kernels: The kernel size of each convolution.
        strides: The stride of each convolution.
        rescale: Whether each latent is min-max normalized to [0, 1].
        hidden_dim: The width of the value stream and of the advantage stream.
        dueling: The streams' hidden layers are ``separate`` or ``shared``. ``none`` has no value stream.
        gradient_scale: The factor on the gradient from the streams to the encoder.
        double: Whether the online network selects the next action (double Q-learning).
        atoms: The number of atoms of the return distribution. 1 learns the mean return with the Huber loss.
        max_return: The support of the return distribution is [−max_return, max_return].
        sigma: The initial noise scale σ₀ of the noisy layers. 0 disables the noise.
        epsilon: The final probability of a random action in training. It decays linearly from 1.
        epsilon_steps: The number of agent steps of learning over which it decays.
        shift: The maximum random shift of a frame, in pixels.
        intensity: The scale of the brightness noise.
        one_next_view: Whether the next action is selected and evaluated on the same augmentation.
        priorities: The settings of prioritized replay.
        max_gradient_norm: The gradient norm limit of three groups: the Q network with the objectives' own
            networks, the forward model and the backward model. None disables clipping.
        target_period: The number of updates per update of the target Q network.
        target_tau: The soft update coefficient of the target Q network.
        encoder_tau: The soft update coefficient of the objectives' target encoder and projection, per update.
        evaluation_epsilon: The probability of a random action in evaluation.
        bfloat16: Whether an update's feature maps are bfloat16 on a GPU. Weights and heads stay float32.
        encoder: Replaces the convolutions that ``filters``, ``kernels`` and ``strides`` describe.
        architecture: The initialization and normalization of the networks.
        symmetric_shift: Whether shifts are uniform on −shift..shift. BBF's end at shift − 1.
        weight_decay: AdamW's decoupled decay of the weight matrices and kernels.
        annealing: The schedule of n and γ.
        bootstrap_offset: The TD target bootstraps from the state n + bootstrap_offset steps ahead. BBF's code
            has −1, which counts the last reward twice.
        resets: The settings of periodic resets.
        single_target: Whether the target Q network is also the objectives' target encoder and projection,
            to which ``encoder_tau`` then does not apply.
        target_acts: Whether the target Q network selects the actions, in training and in evaluation.
    """

    def __init__(
        self,
        spec: EnvSpec,
        batch_size: int = 32,
        updates_per_step: int = 2,
        learning_rate: float = 1e-4,
        discount: float = 0.99,
        return_steps: int = 10,
        filters: Sequence[int] = (32, 64, 64),
        kernels: Sequence[int] = (8, 4, 3),
        strides: Sequence[int] = (4, 2, 1),
        rescale: bool = True,
        hidden_dim: int = 256,
        dueling: Dueling = "separate",
        gradient_scale: float = 2**-0.5,
        double: bool = True,
        atoms: int = 51,
        max_return: float = 10.0,
        sigma: float = 0.1,
        epsilon: float = 0.0,
        epsilon_steps: int = 0,
        shift: int = 4,
        intensity: float = 0.05,
        one_next_view: bool = False,
        priorities: Priorities = Priorities(),  # noqa: B008
        max_gradient_norm: float | None = 10.0,
        target_period: int = 1,
        target_tau: float = 1.0,
        encoder_tau: float = 1.0,
        evaluation_epsilon: float = 0.001,
        bfloat16: bool = False,
        encoder: Encoder | None = None,
        architecture: Architecture = Architecture(),  # noqa: B008
        symmetric_shift: bool = True,
        weight_decay: float = 0.0,
        annealing: Annealing = Annealing(),  # noqa: B008
        bootstrap_offset: int = 0,
        resets: Resets = Resets(),  # noqa: B008
        single_target: bool = False,
        target_acts: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        self.validate_spaces(pixels=spec.pixels, discrete=True)
        validate_range(1, batch_size=batch_size, updates_per_step=updates_per_step, return_steps=return_steps)
        validate_range(1, hidden_dim=hidden_dim, atoms=atoms, target_period=target_period)
        validate_range(0, learning_rate=learning_rate, sigma=sigma, shift=shift, intensity=intensity)
        validate_range(
            0, epsilon_steps=epsilon_steps, gradient_scale=gradient_scale, weight_decay=weight_decay
        )
        validate_range(0, 1, discount=discount, epsilon=epsilon, evaluation_epsilon=evaluation_epsilon)
        validate_range(0, 1, target_tau=target_tau, encoder_tau=encoder_tau)
        validate_range(1e-12, max_return=max_return, max_gradient_norm=max_gradient_norm)
        min_return_steps, self.max_return_steps = annealing.get_return_step_bounds(return_steps)
        if not -min_return_steps < bootstrap_offset <= 0:
            raise UserError(
                f"bootstrap_offset must be between {1 - min_return_steps} and 0 for a return of "
                f"{min_return_steps} step(s), not {bootstrap_offset}."
            )
        self.annealing, self.bootstrap_offset, self.resets = annealing, bootstrap_offset, resets
        self.weight_decay, self.target_acts = weight_decay, target_acts
        self.batch_size, self.updates_per_step = batch_size, updates_per_step
        self.learning_rate, self.max_gradient_norm = learning_rate, max_gradient_norm
        self.discount, self.return_steps, self.priorities = discount, return_steps, priorities
        self.double_q, self.one_next_view = double, one_next_view
        self.epsilon_schedule = LinearSchedule(0, max(1, epsilon_steps * updates_per_step), 1, epsilon)
        self.evaluation_epsilon, self.beta_schedule = evaluation_epsilon, priorities.make_beta_schedule()
        self.target_period, self.target_tau, self.encoder_tau = target_period, target_tau, encoder_tau
        self.use_bfloat16 = bfloat16
        self.register_buffer(
            "importance_exponent", torch.tensor(priorities.beta, dtype=torch.float64), persistent=False
        )
        self.register_buffer("updates_since_reset", torch.tensor(0), persistent=False)
        self.returns = CategoricalReturn(max_return) if atoms > 1 else ScalarReturn()

        if encoder is not None:
            warn_about_replaced_options(Rainbow.__init__, filters=filters, kernels=kernels, strides=strides)
        convs = make_feature_network(spec, encoder, filters, kernels, strides, architecture)
        latent_dim = prod(convs.output_shape)
        self.head = architecture.build_network(
            DuelingHead, latent_dim, hidden_dim, spec.actions, atoms, sigma, dueling, gradient_scale
        )
        # The noise of the latest update, which acting and the next update's target network use.
        self.register_buffer("noise", torch.randn(sum(self.head.noise_sizes)))
        map_encoder = FeatureMapEncoder(convs, rescale, architecture.rescale_epsilon)
        # With a hard update after every step, the target network equals the online network.
        has_q_target = target_period > 1 or target_tau < 1 or single_target or target_acts
        q_target = make_frozen_copy(nn.ModuleList([map_encoder, self.head])) if has_q_target else None
        self.augmentation = make_shift_augmentation(spec, convs, shift, symmetric_shift, intensity)
        self.set_representation(
            make_representation(
                spec,
                self.augmentation,
                map_encoder,
                self.head,
                architecture,
                q_target if single_target else None,
            )
        )
        self.q_target = q_target
        self.policy_module_names = ("q_target",) if target_acts else ("representation.encoder", "head")

    @mark_capturable
    def act(
        self,
        observations: Tensor,
        rng: torch.Generator,
        explore: bool,
        policy_states: Sequence[PolicyState] = (),
    ) -> Tensor:
        """Explore with noisy weights and the ε schedule, or act ε-greedily with the mean weights."""
        epsilon = (
            self.epsilon_schedule.get_value(self.device_update_count) if explore else self.evaluation_epsilon
        )
        greedy_actions = self.compute_q_values(observations, self.noise if explore else None).argmax(1)
        is_random = torch.rand(len(observations), generator=rng, device=rng.device) < epsilon
        return torch.where(
            is_random, self.spec.sample_random_actions((len(observations),), rng), greedy_actions
        )

    @run_in_eval_mode
    def forward(self, observations: Tensor) -> Tensor:
        return self.compute_q_values(observations, None).argmax(1)

    def compute_q_values(self, observations: Tensor, noise: Tensor | None) -> Tensor:
        """Return the acting network's Q values [N, A] of raw ``observations``. ``noise`` None uses μ."""
        acting_target = self.q_target if self.target_acts else None
        encoder, head = acting_target or (self.representation.encoder, self.head)
        inputs = self.augmentation.center_crop(observations, self.noise.dtype)
        return self.returns.compute_expected_return(head(encoder(inputs), noise))

    def prepare_step(self, step: StepContext) -> Metrics:
        """Reset the networks if it is due. An evaluation at that step has seen them before the reset."""
        agent_step = step.env_step // self.spec.env_steps_per_action
        reset_step = self.resets.get_latest_step(agent_step)
        if 0 < reset_step == agent_step:
            self.reset_networks(step.make_generator("reset"))
        if self.annealing.is_enabled:
            self.updates_since_reset.fill_(
                min(self.updates, (agent_step - reset_step) * self.updates_per_step)
            )
        self.importance_exponent.fill_(self.beta_schedule.get_value(step.env_step - step.warmup))
        return {}

    def reset_networks(self, rng: torch.Generator) -> None:
        """Shrink and perturb the weights with samples from ``rng``, and clear the optimizer's state."""
        self.resets.reset_weights(
            self.representation, self.objectives.values(), self._get_q_network(), self.q_target, rng
        )
        self.update_targets(1.0)  # the auxiliary targets that are not part of q_target
        zero_optimizer_state_(self.optimizers_by_name["all"])

    def build_optimizers(self) -> dict[str, torch.optim.Optimizer]:
        return {"all": make_optimizer(self.parameters(), self.device, self.learning_rate, self.weight_decay)}
