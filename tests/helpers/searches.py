"""A task whose best option value is known, and searches on it."""

import csv
import json

import gymnasium as gym
import numpy as np

from benchmarks import train
from benchmarks.config.yaml_io import dump_yaml
from benchmarks.tuning.launchers import SearchLauncher

OPTIMAL_GAIN = 3.0
GAIN_KEY = "env.options.gain"
TASK = "tests.helpers.searches:Parabola-v0"
SCALED_TASK = "tests.helpers.searches:ScaledParabola-v0"
TASK_DIRECTORY = TASK.replace(":", "-")

SUITE = f"""
methods: sac
tasks: ['{TASK}']
steps: 40
threads: 1
data: {{warmup: 35}}
model: {{batch_size: 8, hidden_dim: 8, compile: false}}
evaluation: {{episodes: 1, every: 10}}
logging: {{every: 5, wandb: false}}
"""


class ParabolaEnv(gym.Env):
    """One-step episodes whose reward peaks at ``OPTIMAL_GAIN``. A ``gain`` above ``max_gain`` raises."""

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, gain=0.0, scale=1.0, max_gain=np.inf):
        self.gain, self.scale, self.max_gain = gain, scale, max_gain

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(2, np.float32), {}

    def step(self, action):
        if self.gain > self.max_gain:
            raise ArithmeticError("The gain is unstable.")
        reward = -self.scale * ((self.gain - OPTIMAL_GAIN) ** 2 + 1e-3 * action[0] ** 2)
        return np.zeros(2, np.float32), float(reward), False, True, {}


gym.register("Parabola-v0", ParabolaEnv)
gym.register("ScaledParabola-v0", ParabolaEnv, kwargs={"scale": 1000.0})


class InProcessLauncher(SearchLauncher):
    """Trains one run at a time in this process, which saves the start-up time of a process for each."""

    is_local = True

    def count_local_workers(self, run_count):
        return 1

    def resolve_concurrency(self, validated_runs, run_count):
        return 1

    def cancel_run(self, run):
        """Do nothing: no run is active while the scheduler is polled."""

    def launch_runs(self, runs):
        for run in runs:
            output_directory = run.run_directory.path.parents[2]
            config_path = output_directory / "settings.yaml"
            config_path.write_text(dump_yaml(run.settings))
            try:
                train.main([f"--config={config_path}", f"--out={output_directory}"])
            except ArithmeticError as error:
                self._report_failure(run, str(error))


def write_search(directory, space, text="", **options):
    """Write a suite with ``text``, ``space`` and search ``options``. Return the arguments of ``tune``."""
    path = directory / "suite.yaml"
    path.write_text(SUITE + text + "\n" + dump_yaml({"search": {"space": space, **options}}))
    return [f"--config={path}", f"--out={directory / 'out'}"]


def read_trials(directory):
    """Return the records of the trials of the search that :func:`write_search` wrote to ``directory``."""
    records = [json.loads(path.read_text()) for path in directory.glob("out/trial-*/trial.json")]
    return sorted(records, key=lambda record: record["number"])


def read_ranking(directory):
    with (directory / "out/trials.csv").open() as file:
        return list(csv.DictReader(file))
