"""Acting with a recurrent state, which each episode keeps in its ``PolicyState``."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from datamodules.envs.episode import PolicyState
from modules.core.agent import Agent

type RecurrentState = dict[str, Tensor]
type ActStep = Callable[
    [Tensor, Tensor, Tensor, RecurrentState, torch.Generator, bool], tuple[Tensor, RecurrentState]
]

SELECTED_ACTION_KEY = "selected_action"


def act_recurrently(
    agent: Agent,
    act_step: ActStep,
    initial_state: RecurrentState,
    observations: Tensor,
    rng: torch.Generator,
    explore: bool,
    policy_states: Sequence[PolicyState],
) -> Tensor:
    """Batch the states of the episodes, call ``act_step`` as a graph, and store the next states.

    Args:
        agent: The agent whose ``act`` method received the last four arguments.
        act_step: A method that maps (observations, previous actions, is_first, state, rng, explore) to
            (actions, next state), and follows the rules of an update. ``is_first``, [B], is true where an
            episode has no state yet. The previous action is 0 there.
        initial_state: The state of such an episode, without a batch dimension.
        observations: One raw observation for each episode.
        rng: The generator of all noise.
        explore: Whether the actions are for training.
        policy_states: One for each observation. If empty, each observation starts an episode.
    """
    spec, device = agent.spec, observations.device
    policy_states = policy_states or [PolicyState() for _ in observations]
    action_dtype = torch.long if spec.discrete else next(agent.parameters()).dtype
    zero_action = torch.zeros(() if spec.discrete else spec.actions, dtype=action_dtype, device=device)

    def get_previous_action(policy_state: PolicyState) -> Tensor:
        if not policy_state:
            return zero_action
        if policy_state.previous_action is None:  # the caller does not report the executed actions
            return policy_state[SELECTED_ACTION_KEY].to(zero_action)
        return torch.tensor(policy_state.previous_action, dtype=action_dtype, device=device)

    # A checkpoint restores a state on the CPU.
    state = {
        name: torch.stack([policy_state.get(name, initial).to(device) for policy_state in policy_states])
        for name, initial in initial_state.items()
    }
    previous_actions = torch.stack([get_previous_action(policy_state) for policy_state in policy_states])
    is_first = torch.tensor([not policy_state for policy_state in policy_states], device=device)
    run_function = agent.run_acting_function if explore else agent.run_evaluation_function
    actions, state = run_function(act_step, observations, previous_actions, is_first, state, rng, explore)
    for name, values in (state | {SELECTED_ACTION_KEY: actions}).items():
        for policy_state, value in zip(policy_states, values.unbind(), strict=True):
            policy_state[name] = value
    return actions
