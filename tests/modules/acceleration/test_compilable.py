"""A gradient step compiles into one graph, and only once."""

from functools import partial

import pytest
import torch

from callbacks import CycleWarmup
from datamodules import StepContext
from modules.algorithms.pixel_sac import agent as sac
from modules.algorithms.rainbow import learner as rainbow
from modules.algorithms.rainbow.priorities import Priorities
from tests.helpers.toys import (
    PRESETS,
    SPECS,
    make_random_replay_buffer,
    make_small_pixel_agent,
    make_small_playvirtual,
)

ANNEALED_PRIORITIES = Priorities(beta_steps=4)
AGENT_FACTORIES = [
    pytest.param(partial(make_small_playvirtual, SPECS["dmc"], actor_period=1), id="playvirtual-dmc"),
    pytest.param(
        partial(make_small_playvirtual, SPECS["atari"], priorities=ANNEALED_PRIORITIES),
        id="playvirtual-atari",
    ),
    *(
        pytest.param(
            partial(make_small_pixel_agent, method, SPECS[family]),
            id=f"{family}/{method}",
            marks=pytest.mark.slow,
        )
        for family, method in PRESETS
    ),
]


@pytest.mark.parametrize("make_agent", AGENT_FACTORIES)
def test_update_compiles_without_graph_breaks_or_recompilation(make_agent, monkeypatch):
    """The optimizer step is excluded. ``test_compilation.py`` covers the state-based agents."""
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    for agent_module in sac, rainbow:
        monkeypatch.setattr(agent_module, "backward_and_step", lambda loss, *_: loss.detach())
    torch.compiler.reset()
    agent, warmup = make_agent(), CycleWarmup(6)
    agent.first_updates = 1
    agent.update = torch.compile(agent.update, backend=record_graph, fullgraph=True)
    agent.configure_optimizers()
    warmup.attach_agent(agent)
    graph_counts, cycle_weights = [], set()
    for step in range(6):
        warmup.set_step(step)
        metrics = agent.learn(
            StepContext(step, 0, None, make_random_replay_buffer(agent.spec, steps=40 + step), seed=0)
        )
        graph_counts.append(len(graphs))
        cycle_weights.add(float(metrics.get("lambda/cycle", step)))
    assert 1 <= graph_counts[1] == graph_counts[-1] <= 2  # one per value of is_periodic_update
    assert len(cycle_weights) == 6
