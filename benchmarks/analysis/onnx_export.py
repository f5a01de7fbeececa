"""Writes a greedy policy as one ONNX file, after checking it with onnxruntime."""

import json
from contextlib import closing
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import torch

from benchmarks.analysis.onnx_graph import INPUT_NAME, convert_module
from benchmarks.analysis.recording import get_method_name, record_episodes
from benchmarks.policy import Policy
from datamodules.runtime.errors import UserError
from datamodules.runtime.files import open_atomic

OBSERVATION_COUNT = 100
"""The number of real observations on which the graph is checked."""

MAX_ACTION_ERROR = 1e-3
MAX_DISCRETE_MISMATCH_COUNT = 1
"""Rounding can change the best of two nearly equal Q values."""


class Verification(NamedTuple):
    """How onnxruntime's actions differ from PyTorch's on ``OBSERVATION_COUNT`` observations."""

    mismatch_count: int
    max_error: float


def export_policy(policy: Policy, path: Path) -> Verification:
    """Write ``agent.forward`` of ``policy``, in float32, to ``path``. Write nothing if the check fails."""
    name = type(policy.agent).__name__
    if path.suffix.lower() != ".onnx":
        raise UserError(f"The ONNX path must end in .onnx, not {path}.")
    if policy.agent.is_recurrent:
        raise UserError(
            f"{name} acts on the history of its episode, but an ONNX policy is a function of one "
            "observation. Use benchmarks.policy.load_policy, or --minari."
        )
    if policy.agent.acts_with_termination_rule:
        raise UserError(f"{name} plans each action and has no policy network to export. --minari works.")
    observations, expected_actions = _record_examples(policy)
    agent = deepcopy(policy.agent).to("cpu", torch.float32).eval().requires_grad_(False)
    agent.executor.close()  # its cache keys would fix the batch size
    metadata = _describe_policy(policy)
    try:
        model = convert_module(agent, torch.from_numpy(observations))
        onnx.helper.set_model_props(model, metadata)
        content = model.SerializeToString()
        onnx.checker.check_model(content)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        batches = np.split(observations, [1, 4])  # three batch sizes
        actions = np.concatenate([session.run(None, {INPUT_NAME: batch})[0] for batch in batches])
    except Exception as error:  # the three libraries have no common base class
        raise UserError(f"Cannot convert {name}.forward to ONNX: {_get_root_message(error)}") from error

    verification = _compare_actions(actions, expected_actions)
    if verification.mismatch_count > (MAX_DISCRETE_MISMATCH_COUNT if agent.spec.discrete else 0):
        raise UserError(
            f"onnxruntime's actions differ from those of {name}.forward on {verification.mismatch_count} of "
            f"{len(actions)} observations, by up to {verification.max_error:.2g}. {path} was not written."
        )
    with open_atomic(path) as file:
        file.write(content)
    return verification


def _record_examples(policy: Policy) -> tuple[np.ndarray, np.ndarray]:
    """Return real observations with the actions of ``forward``, which must be those of the policy."""
    agent, observation_list, action_list = policy.agent, [], []
    episodes = record_episodes(
        policy, policy.task, policy.settings["seed"], OBSERVATION_COUNT, OBSERVATION_COUNT
    )
    with closing(episodes):
        for episode in episodes:
            observation_list += episode.observations[:-1]
            action_list += episode.actions
            if len(action_list) >= OBSERVATION_COUNT:
                break
    if len(action_list) < OBSERVATION_COUNT:
        raise FloatingPointError("The simulation diverged at the first step of the policy's episodes.")
    observations = np.array(
        observation_list[:OBSERVATION_COUNT], np.uint8 if agent.spec.pixels else np.float32
    )
    with torch.no_grad():
        greedy_actions = agent(torch.from_numpy(observations).to(agent.device)).cpu().numpy()
    # A discrete policy may be ε-greedy in evaluation, so only its state shows a dependence on the past.
    differences = _compare_actions(np.array(action_list[:OBSERVATION_COUNT]), greedy_actions)
    if episode.has_policy_state or (differences.mismatch_count and not agent.spec.discrete):
        raise UserError(
            f"{type(agent).__name__} keeps a state between steps or samples its actions, but an ONNX policy "
            "is a function of one observation. --minari works."
        )
    return observations, greedy_actions


def _compare_actions(actual: np.ndarray, expected: np.ndarray) -> Verification:
    errors = np.abs(actual - expected).reshape(len(expected), -1).max(1)
    return Verification(int((~(errors <= MAX_ACTION_ERROR)).sum()), float(errors.max()))  # NaN is a mismatch


def _describe_policy(policy: Policy) -> dict[str, str]:
    """Return the file's metadata: the meaning of the input and the output, and the run."""
    spec, settings, options = policy.agent.spec, policy.settings, asdict(policy.task)
    shape = ", ".join(map(str, ("batch", *spec.observation_shape)))
    padding = "zeros" if spec.zero_padding else "copies of its first frame"
    return {
        "observations": f"uint8 [{shape}]: {spec.frame_stack} frame(s) of {spec.frame_shape[0]} channel(s) "
        f"each, oldest first, with values from 0 to 255. An episode's first stack is padded with {padding}."
        if spec.pixels
        else f"float32 [{shape}]: the flattened state, not normalized.",
        "actions": f"int64 [batch]: the index of the greedy action, from 0 to {spec.actions - 1}."
        if spec.discrete
        else f"float32 [batch, {spec.actions}]: the greedy action in [-1, 1], which maps linearly to the "
        "bounds of the environment's actions.",
        "env_steps_per_action": str(spec.env_steps_per_action),
        "task": options.pop("name"),
        "env": json.dumps(options),
        "method": get_method_name(policy),
        "seed": str(settings["seed"]),
        "steps": str(settings["steps"]),
    }


def _get_root_message(error: BaseException) -> str:
    """Return the first line of the innermost cause of ``error``. The exporter wraps it in a long report."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().partition('\n')[0]:.300}"
