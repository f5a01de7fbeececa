"""Short training runs and injected faults, shared by the tests of emulated graphs and of CUDA graphs."""

import random
from functools import partial

import torch
from lightning import Callback

from benchmarks.config.presets import list_methods
from callbacks import Checkpoints, Evaluation
from datamodules import ReplayDataModule, get_datamodule
from modules import Rainbow
from modules.algorithms.rainbow.priorities import Priorities
from modules.objectives import Prediction
from modules.world.ensemble import EnsembleSettings
from tests.helpers.dhmbpo_agents import make_small_dhmbpo
from tests.helpers.rssm_agents import make_small_dreamer, make_small_planet
from tests.helpers.simple_agents import make_small_simple
from tests.helpers.slac_agents import make_small_slac
from tests.helpers.toys import (
    PRESETS,
    SMALL_SIZES,
    ToyTask,
    fit_agent,
    make_small_pixel_agent,
    make_small_playvirtual,
    make_small_state_agent,
)

STEP_COUNT, WARMUP_STEP_COUNT, RESUME_STEP = 84, 40, 62
ANNEALED_PRIORITIES = Priorities(beta_steps=30)
MODEL_BASED_SETTINGS = {
    "updates_per_step": 2,
    "epoch_length": 20,
    "refit_period": 10,
    "forward_length": (0, 2, 0, 2),  # the model buffer starts empty, and is reallocated twice
    "ensemble": EnsembleSettings(3, 2, hidden_dim=8, batch_size=2, max_passes=2),
}
PRESET_OVERRIDES = {
    ("dmc", "mlr"): {"horizon": 3, "mask_block_length": 2, "auxiliary_warmup": 30},
    ("dmc", "mlr_cycle"): {"horizon": 8, "auxiliary_warmup": 30},
    ("dmc", "sac_ae"): {"first_updates": 3},
    **{("atari", method): {"resets.period": 18} for method in ("bbf", "bbf_cycle", "bbf_rr8", "bbf_small")},
    ("atari", "der"): {"target_period": 5},
    ("atari", "drq"): {"epsilon_steps": 30},
    ("atari", "otr"): {"updates_per_step": 2, "target_period": 3},
}

CASES = {
    **{
        f"{family}/{method}": (
            task,
            partial(
                make_small_pixel_agent, method, batch_size=4, **PRESET_OVERRIDES.get((family, method), {})
            ),
        )
        for family, task in {"dmc": "reach", "atari": "catch"}.items()
        for method in list_methods(family)
        if (family, method) in PRESETS
    },
    "dmc/playvirtual": ("reach", partial(make_small_playvirtual, batch_size=4, backward_weight=1.0)),
    "atari/playvirtual": (
        "catch",
        partial(make_small_playvirtual, batch_size=4, priorities=ANNEALED_PRIORITIES),
    ),
    "slac": ("reach", make_small_slac),
    "planet": ("reach", make_small_planet),
    "dreamer": ("reach", make_small_dreamer),
    "simple": ("catch", make_small_simple),
    "dhmbpo": ("steer", make_small_dhmbpo),
    "sac": ("steer", partial(make_small_state_agent, "sac")),
    "mbpo": ("steer", partial(make_small_state_agent, "mbpo", **MODEL_BASED_SETTINGS)),
    "bmpo": ("steer", partial(make_small_state_agent, "bmpo", **MODEL_BASED_SETTINGS, backward_loss="gan")),
    "pets": ("steer", partial(make_small_state_agent, "pets", refit_period=15)),
    "slbo": (
        "steer",
        partial(
            make_small_state_agent,
            "slbo",
            stage_length=20,
            model_updates=4,
            policy_updates=2,
            samples=80,
            horizon=8,
        ),
    ),
}


class MetricsRecorder(Callback):
    def __init__(self):
        self.metrics = {}

    def on_train_batch_end(self, trainer, agent, outputs, *_):
        self.metrics[get_datamodule(trainer).env_steps] = dict(outputs)


def train_case(task, make_agent, cuda_graph, *callbacks, checkpoint_directory=None, **trainer_options):
    """Train on ``task`` across episode boundaries and a wraparound of the replay buffer.

    With ``checkpoint_directory``, the run stops at ``RESUME_STEP`` and resumes from its checkpoint.

    Returns:
        The agent of each fit, and a record of everything that the run computed.
    """
    agents, recorder = [], MetricsRecorder()
    for step_count in [RESUME_STEP, STEP_COUNT] if checkpoint_directory else [STEP_COUNT]:
        torch.manual_seed(len(agents))
        data = ReplayDataModule(ToyTask(task), step_count, warmup=WARMUP_STEP_COUNT, capacity=64)
        agents.append(make_agent(data.spec, cuda_graph=cuda_graph))
        evaluation, checkpoints = Evaluation(2, every=None), []
        if checkpoint_directory:
            checkpoints = [Checkpoints(keep=True)]
            trainer_options |= {"default_root_dir": checkpoint_directory, "enable_checkpointing": True}
        checkpoint = checkpoint_directory / "checkpoint.ckpt" if len(agents) > 1 else None
        fit_agent(
            agents[-1],
            data,
            recorder,
            evaluation,
            *callbacks,
            *checkpoints,
            ckpt_path=checkpoint,
            **trainer_options,
        )
    assert data.replay_buffer.oldest_slot > 0 and data.episode_count > 2
    record = {
        "weights": agents[-1].state_dict(),
        "replay": data.replay_buffer.state_dict(),
        "metrics": recorder.metrics,
        "returns": evaluation.history[-1]["returns"],
        "updates": agents[-1].updates,
    }
    return agents, record


class PythonBetaRainbow(Rainbow):
    def prepare_step(self, step):
        vars(self)["importance_exponent"] = self.beta_schedule.get_value(step.env_step - step.warmup)
        return {}


class ReallocatedBetaRainbow(Rainbow):
    def prepare_step(self, step):
        beta = self.beta_schedule.get_value(step.env_step - step.warmup)
        self.importance_exponent = self.importance_exponent.new_tensor(beta)
        return {}


class ClosureBetaRainbow(Rainbow):
    """No attribute holds β, so only the comparison of a replay with an eager call can detect this fault."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        betas = []
        self.append_beta, self.get_beta = lambda beta: betas.append(beta), lambda: betas[-1]

    def prepare_step(self, step):
        self.append_beta(self.beta_schedule.get_value(step.env_step - step.warmup))
        return {}

    def gather_batch(self, replay_buffer, starts):
        self.importance_exponent.fill_(self.get_beta())
        return super().gather_batch(replay_buffer, starts)


class UpdateCountRainbow(Rainbow):
    def update(self, batch, random_inputs, is_periodic_update):
        return super().update(
            batch._replace(weights=batch.weights * (self.updates > 40)), random_inputs, is_periodic_update
        )


class HostReadObjective(Prediction):
    def __init__(self):
        super().__init__(horizon=1)

    def forward(self, encoded, random_inputs):
        return super().forward(encoded, random_inputs) / encoded.z.mean().item()


class CallCountObjective(Prediction):
    """Its loss is zero for 60 calls, so the first replay comparisons cannot detect the counter."""

    def __init__(self):
        super().__init__(horizon=1)
        self.call_count = 0

    def forward(self, encoded, random_inputs):
        self.call_count += 1
        return super().forward(encoded, random_inputs) * (self.call_count > 60)


class HostRandomObjective(Prediction):
    """Samples on the host, but its loss almost never depends on the sample."""

    def __init__(self):
        super().__init__(horizon=1)

    def forward(self, encoded, random_inputs):
        return super().forward(encoded, random_inputs) * (random.random() < 1 - 1e-9)


class LearningRateDecay(Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.optimizers[0].param_groups[0]["lr"] *= 0.9


def make_faulty_agent(agent_class, objective_class, spec, **settings):
    objectives = {"faulty": objective_class()} if objective_class else None
    return agent_class(
        spec,
        **SMALL_SIZES[True] | {"batch_size": 4},
        priorities=ANNEALED_PRIORITIES,
        objectives=objectives,
        compile=False,
        **settings,
    )


FAULTS = {
    "python_beta": (partial(make_faulty_agent, PythonBetaRainbow, None), [], "importance_exponent"),
    "reallocated_tensor": (
        partial(make_faulty_agent, ReallocatedBetaRainbow, None),
        [],
        "importance_exponent",
    ),
    "closure_beta": (
        partial(make_faulty_agent, ClosureBetaRainbow, None),
        [],
        "replay 1 of agent_step differs",
    ),
    "update_count": (partial(make_faulty_agent, UpdateCountRainbow, None), [], "agent.updates"),
    "item": (partial(make_faulty_agent, Rainbow, HostReadObjective), [], "cannot be captured"),
    "python_counter": (partial(make_faulty_agent, Rainbow, CallCountObjective), [], "faulty.call_count"),
    "host_random": (
        partial(make_faulty_agent, Rainbow, HostRandomObjective),
        [],
        "random numbers on the host",
    ),
    "learning_rate": (partial(make_faulty_agent, Rainbow, None), [LearningRateDecay()], "param_groups.0.lr"),
}
"""By name: the agent's factory, additional callbacks, and a substring of the expected fallback reason."""
