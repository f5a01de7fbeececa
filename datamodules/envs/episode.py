"""An episode in progress, with its checkpoint state."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from datamodules.envs.validation import convert_reward, validate_array
from datamodules.runtime.errors import InvalidEnvOutputError

PIXEL_TOLERANCE = 2
STATE_TOLERANCE = 1e-6


class PolicyState(dict[str, Tensor]):
    """The policy's recurrent state within an episode, such as a plan. It is empty at the first step.

    Attributes:
        previous_action: The last action of this episode, also if it was random, or None at its first step.
    """

    previous_action: np.ndarray | None = None

    @property
    def is_episode_start(self) -> bool:
        return self.previous_action is None


class Trajectory(NamedTuple):
    """An episode of T steps with state observations."""

    observations: Tensor  # [T + 1, O]
    actions: Tensor  # [T, A]
    rewards: Tensor  # [T]


class StepResult(NamedTuple):
    """An agent step as the agent learns from it, in the argument order of ``ReplayBuffer.add_transition``."""

    action: Any
    reward: float
    observation: np.ndarray
    terminal: bool
    reset: bool


class Episode:
    """One episode in ``env``. A checkpoint stores its seed and actions, and a resume replays them.

    The simulators' own snapshots are incomplete: they omit reacher's target and some games' hardware state.

    Training and evaluation both step through this class, which raises ``InvalidEnvOutputError`` at the first
    non-finite or malformed value.

    Attributes:
        is_success: The latest ``info["is_success"]``, or None if the environment has reported none.
        physics_error: Whether the last step truncated the episode because the simulation diverged. That step
            repeats the previous frame, so it is not a real transition.
    """

    def __init__(self, env: gym.Env, seed: int) -> None:
        self.env, self.seed = env, seed
        try:
            self.observation, info = env.reset(seed=seed)
            validate_array(self.observation, np.shape(self.observation))
        except InvalidEnvOutputError as error:
            raise self._add_context(error, "reset") from None
        self.simulator_state = info.get("simulator_state", self.observation)
        self.actions: list[np.ndarray] = []
        self.rewards: list[float] = []
        self.states = [self.observation] if self.observation.ndim == 1 else None  # images are not stored
        self.policy_state = PolicyState()
        self.is_success: bool | None = None
        self.episode_return = 0.0
        self.done = False
        self.physics_error = False

    def step(self, action: np.ndarray) -> StepResult:
        if not np.isfinite(action).all():  # a simulator would report it as a physics error
            raise FloatingPointError(f"The agent's action is not finite: {np.asarray(action).tolist()}.")
        try:
            observation, reward, terminated, truncated, info = self.env.step(action)
            self.observation = validate_array(observation, self.observation.shape)
            reward = convert_reward(reward)
            learning_reward = convert_reward(info.get("learning_reward", reward), "learning_reward")
        except InvalidEnvOutputError as error:
            raise self._add_context(error, f"step {len(self.actions) + 1}") from None
        self.simulator_state = info.get("simulator_state", self.observation)
        self.actions.append(action)
        self.policy_state.previous_action = action
        self.is_success = bool(info["is_success"]) if "is_success" in info else self.is_success
        self.episode_return += reward
        self.done = bool(terminated or truncated)
        self.physics_error = self.done and bool(info.get("physics_error"))
        terminal = bool(info.get("return_ends", terminated))
        self.rewards.append(learning_reward)
        if self.states:
            self.states.append(self.observation)
        return StepResult(action, learning_reward, self.observation, terminal, self.done)

    def get_trajectory(self, device: torch.device, dtype: torch.dtype) -> Trajectory:
        fields = self.states, self.actions, self.rewards
        return Trajectory(*(torch.as_tensor(np.array(field), device=device, dtype=dtype) for field in fields))

    def state_dict(self) -> dict[str, Any]:
        return {
            "seed": self.seed,
            "actions": torch.from_numpy(np.array(self.actions)),
            "memory": dict(self.policy_state),
            "summary": self._get_summary(),
            "simulator_state": torch.from_numpy(np.array(self.simulator_state)),
        }

    @classmethod
    def replay_from_state(cls, env: gym.Env, state: dict[str, Any]) -> "Episode | None":
        """Replay the episode saved in ``state`` in ``env``. Return None unless it reaches the saved state."""
        episode = cls(env, state["seed"])
        for action in state["actions"].numpy().copy():
            episode.step(action)
            if episode.done:
                return None
        episode.policy_state.update({name: value.clone() for name, value in state["memory"].items()})
        saved_state = state.get("simulator_state")  # absent in format 1
        if saved_state is not None and not _is_same_state(episode.simulator_state, saved_state.numpy()):
            return None
        return episode if episode._get_summary() == state["summary"] else None

    def _get_summary(self) -> list[float]:
        """Return the values that a replay must reproduce exactly: the return and any state vector."""
        return [self.episode_return, *(self.observation.tolist() if self.states else [])]

    def _add_context(self, error: InvalidEnvOutputError, position: str) -> InvalidEnvOutputError:
        base_env = self.env.unwrapped
        name = base_env.spec.id if base_env.spec else type(base_env).__name__
        return InvalidEnvOutputError(f"{name}, at {position} of the episode with seed {self.seed}: {error}")


def _is_same_state(actual: np.ndarray, expected: np.ndarray) -> bool:
    """Return whether two simulator states or frame stacks are equal, up to another machine's rounding."""
    tolerance = PIXEL_TOLERANCE if expected.dtype == np.uint8 else STATE_TOLERANCE
    return np.shape(actual) == expected.shape and np.allclose(actual, expected, rtol=0, atol=tolerance)
