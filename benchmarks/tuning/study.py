"""Samples and prunes trials with Optuna.

Each decision builds an in-memory study from the stored trials, so it is the same after a resume.
"""

from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from benchmarks.tuning.scoring import Scorer
from benchmarks.tuning.search import Search
from benchmarks.tuning.space import Dimension, Parameters, serialize_value
from benchmarks.tuning.trial import Trial
from datamodules.runtime.seeding import derive_seed


def sample_parameters(search: Search, trials: list[Trial], number: int) -> Parameters:
    """Return the parameters of trial ``number`` of ``search``, which differ from those of all ``trials``."""
    distributions = {key: _make_distribution(dimension) for key, dimension in search.space.items()}
    seed, scorer = derive_seed(search.options.seed, "search", number) % 2**32, Scorer(trials)
    # Before a trial has finished, the sampler could only learn from failures.
    startup_count = search.options.random_trials if scorer.finished_trials else len(trials) + 1
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=startup_count)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.add_trials(_freeze_trial(trial, distributions, scorer) for trial in trials)
    used_points = {serialize_value(trial.parameters) for trial in trials}
    # Runs are deterministic, so a repeated point would only repeat its score.
    random_study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
    while True:
        values = study.ask(distributions).params
        parameters = {
            key: dimension[choices.choices.index(values[key])]
            if isinstance(dimension, list)
            and isinstance(choices := distributions[key], CategoricalDistribution)
            else values[key]
            for key, dimension in search.space.items()
        }
        if serialize_value(parameters) not in used_points:
            return parameters
        study = random_study


def find_pruning_step(search: Search, trial: Trial, scorer: Scorer, budgets: dict[str, int]) -> int | None:
    """Return the environment step at which the running ``trial`` is to be pruned, or None.

    The runs that are past ``prune_after`` are compared with the same tasks and seeds of the finished trials,
    at the latest step that all of them have evaluated. ``budgets`` has the budget of each task.
    """
    options = search.options
    curves = {
        (task, seed): curve
        for (task, seed), curve in trial.curves.items()
        if curve and max(curve) > 0 and max(curve) >= options.prune_after * budgets[task]
    }
    if not options.prune or {task for task, _ in curves} != set(search.tasks):
        return None
    if sum(max(curve) >= budgets[task] for (task, _), curve in curves.items()) == search.runs_per_trial:
        return None  # pruning would save nothing
    common_steps = set.intersection(*map(set, curves.values())) - {0}
    if not common_steps or len(scorer.finished_trials) < options.prune_min_trials:
        return None
    run_keys, step = list(curves), max(common_steps)
    study = optuna.create_study(direction="maximize")
    for finished_trial in scorer.finished_trials:
        if (score := scorer.compute_step_score(finished_trial, run_keys, step)) is not None:
            study.add_trial(create_trial(value=score, intermediate_values={step: score}))
    scores: dict[int, Any] = {step: scorer.compute_step_score(trial, run_keys, step) for step in common_steps}
    # Optuna's percentile is the share of trials to keep.
    pruner = optuna.pruners.PercentilePruner(100 - options.prune_percentile, options.prune_min_trials)
    is_pruned = pruner.prune(study, create_trial(state=TrialState.RUNNING, intermediate_values=scores))
    return step if is_pruned else None


def _make_distribution(dimension: Dimension) -> BaseDistribution:
    if isinstance(dimension, list):  # Optuna's choices must be scalars
        return CategoricalDistribution([serialize_value(choice) for choice in dimension])
    if dimension.is_integer:
        return IntDistribution(int(dimension.low), int(dimension.high), dimension.log, dimension.step)
    return FloatDistribution(dimension.low, dimension.high, dimension.log)


def _freeze_trial(trial: Trial, distributions: dict[str, BaseDistribution], scorer: Scorer) -> FrozenTrial:
    values = {
        key: serialize_value(value) if isinstance(distributions[key], CategoricalDistribution) else value
        for key, value in trial.parameters.items()
    }
    outcome: dict[str, Any]
    if trial.state == "finished":
        outcome = {"value": scorer.compute_final_score(trial)}
    elif trial.state == "running":
        outcome = {"state": TrialState.RUNNING}
    elif step := trial.pruned_step:
        returns = {key: curve[step] for key, curve in trial.curves.items() if step in curve}
        outcome = {"state": TrialState.PRUNED, "intermediate_values": {step: scorer.compute_score(returns)}}
    else:  # TPE ignores a failed trial and would sample near it again. It ranks this one last.
        outcome = {"state": TrialState.PRUNED}
    return create_trial(params=values, distributions=distributions, **outcome)
