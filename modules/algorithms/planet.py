"""PlaNet: plan every action in a latent dynamics model (Hafner et al., arXiv 1811.04551)."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from datamodules import EnvSpec, StepContext
from datamodules.runtime.errors import validate_range
from modules.algorithms.rssm_agent import RSSMAgent
from modules.core.workloads import Workload
from modules.world.planners import ClippedCEM


class PlaNet(RSSMAgent):
    """Selects each action by the cross-entropy method on predicted rewards. It has no actor or critic.

    Args:
        planner: The settings of the cross-entropy method.
        bit_depth: The number of bits to which a color value is quantized, before uniform noise fills its bin.
    """

    activation_class = nn.ReLU
    policy_module_names = ("encoder", "rssm", "reward_model")

    def __init__(
        self,
        spec: EnvSpec,
        planner: ClippedCEM = ClippedCEM(),  # noqa: B008
        bit_depth: int = 5,
        **kwargs: Any,
    ) -> None:
        super().__init__(spec, **kwargs)
        validate_range(1, 8, bit_depth=bit_depth)
        self.planner, self.bit_depth = planner, bit_depth

    def preprocess_observations(self, observations: Tensor, rng: torch.Generator) -> Tensor:
        bins = observations.movedim(-3, -1).contiguous() >> (8 - self.bit_depth)
        noise = torch.rand(bins.shape, generator=rng, device=rng.device).to(self.weight_dtype)
        return noise.add_(bins).div_(2**self.bit_depth).sub_(0.5)

    def compute_kl_loss(self, kl: Tensor) -> Tensor:
        return (kl - self.free_nats).relu().mean()

    def select_actions(self, features: Tensor, rng: torch.Generator, explore: bool) -> Tensor:
        """Return the first action of the plan from each of ``features``, without a warm start."""
        score_plans = partial(self.score_plans, features, rng=rng)
        return self.planner.optimize_plans(len(features), self.spec.actions, score_plans, rng)[0]

    def score_plans(self, features: Tensor, plans: Tensor, rng: torch.Generator) -> Tensor:
        """Return the predicted return, [B, N], of ``plans``, [H, B, N, A], from ``features``, [B, F]."""
        actions = plans.flatten(1, 2).to(features.dtype)
        noise = self.sample_noise(rng, *actions.shape[:2], self.rssm.stochastic_dim)
        features = features.repeat_interleave(plans.shape[2], dim=0)
        returns = features.new_zeros(len(features), 1)
        for step_actions, step_noise in zip(actions, noise, strict=True):
            features = self.rssm.imagine_step(features, step_actions, step_noise)
            returns += self.reward_model(features)
        return returns.view(plans.shape[1:3])

    def get_workloads(self) -> dict[str, Workload]:
        """Return the update and one plan. Plans have no units, since an agent step's time includes them."""

        def plan_action(step: StepContext) -> None:
            observations = step.replay_buffer.gather_observations(step.replay_buffer.slots[:1])
            self.act(observations, step.make_generator("act"), explore=True)

        return super().get_workloads() | {"plan": Workload(lambda _: plan_action, lambda _: 0)}
