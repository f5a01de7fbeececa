"""Records an episode, has the agent predict rollouts along it, and writes their figure."""

import warnings
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import torch

from benchmarks.analysis.frame_figure import draw_frame_rollouts
from benchmarks.analysis.latent_figure import draw_latent_rollouts
from benchmarks.analysis.recording import get_method_name, record_episodes
from benchmarks.analysis.state_figure import draw_state_rollouts
from benchmarks.policy import Policy
from benchmarks.reporting.plotting import STYLE
from datamodules import Task
from datamodules.runtime.errors import UserError
from datamodules.runtime.files import open_atomic
from datamodules.runtime.seeding import make_generator
from modules.core.agent import Agent
from modules.world.frame_rollouts import FrameRollouts
from modules.world.rollout_preview import StateRollouts

MAX_STEPS = 500
"""The number of agent steps at the start of the episode that the figure is based on."""

METADATA_BY_SUFFIX: dict[str, dict[str, Any]] = {
    ".png": {},
    ".pdf": {"CreationDate": None},
    ".svg": {"Date": None},
}
FONT_SIZES: dict[Any, Any] = {"font.size": 8, "axes.titlesize": 8, "figure.titlesize": 9}


def write_rollout_figure(path: Path, policy: Policy, task: Task, seed: int) -> None:
    """Draw the model's rollouts along the first evaluation episode.

    Args:
        path: The output file: ``.png``, ``.pdf`` or ``.svg``.
        policy: The policy, whose agent must have all its trained networks.
        task: The task in which the episode is recorded.
        seed: The seed of the episode and of the model's samples.
    """
    agent, suffix = policy.agent, path.suffix.lower()
    method = get_method_name(policy)
    no_model_error = UserError(f"{method} learns no dynamics model, so it has no rollouts to draw.")
    if suffix not in METADATA_BY_SUFFIX:
        raise UserError(f"The path of the rollout figure must end in .png, .pdf or .svg, not {path}.")
    if type(agent).predict_rollouts is Agent.predict_rollouts:
        raise no_model_error
    if not policy.has_all_networks:
        raise UserError(
            "Rollouts need the trained dynamics model, which policy.pt does not hold. Name a run directory "
            "that has its model.ckpt, with --trust if the run has a custom objective."
        )

    [recording] = record_episodes(policy, task, seed, episode_count=1, max_steps=MAX_STEPS)
    if len(recording.actions) < 2:
        raise UserError("Rollouts need an episode of at least 2 steps. Select another episode with --seed.")
    observations, actions = np.array(recording.observations), np.array(recording.actions)
    rng = make_generator(agent.device, seed, "rollout figure")
    with torch.no_grad():
        rollouts = agent.predict_rollouts(_to_tensor(observations, agent), _to_tensor(actions, agent), rng)
    if rollouts is None:
        raise no_model_error

    with matplotlib.rc_context(STYLE | FONT_SIZES), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Data has no positive")
        if isinstance(rollouts, StateRollouts):
            figure = draw_state_rollouts(observations, rollouts)
        elif isinstance(rollouts, FrameRollouts):
            figure = draw_frame_rollouts(rollouts)
        else:
            figure = draw_latent_rollouts(observations[:, -agent.spec.frame_shape[0] :], rollouts)
        figure.suptitle(f"{method} on {task.name}", fontweight="bold")
        with open_atomic(path) as file:
            figure.savefig(file, format=suffix[1:], dpi=200, metadata=METADATA_BY_SUFFIX[suffix])


def _to_tensor(array: np.ndarray, agent: Agent) -> torch.Tensor:
    """Move ``array`` to the device of ``agent``, and to its dtype if it is floating-point."""
    tensor = torch.as_tensor(array, device=agent.device)
    return tensor.to(next(agent.parameters()).dtype) if tensor.is_floating_point() else tensor
