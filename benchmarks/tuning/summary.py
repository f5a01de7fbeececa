"""The outcome of a search: the ranking of its trials, and the suite that trains the best one again."""

import csv
import io
import math
import shlex
from collections import Counter
from itertools import count, islice
from statistics import stdev

from benchmarks.config.presets import apply_presets
from benchmarks.config.settings import Settings, flatten_settings, merge_settings
from benchmarks.config.yaml_io import dump_yaml
from benchmarks.console import print_table
from benchmarks.tuning.scoring import Scorer, average_over_seeds
from benchmarks.tuning.search import Search
from benchmarks.tuning.space import format_value, serialize_value
from benchmarks.tuning.trial import Trial
from datamodules.runtime.files import write_text_atomic

MAX_PRINTED_TRIALS = 10
MIN_FRESH_SEEDS = 5


def summarize_search(search: Search, trials: list[Trial]) -> bool:
    """Print the ranking of ``trials``, and write trials.csv and best.yaml. Return whether any finished."""
    scorer, output_directory = Scorer(trials), search.suite.output_directory
    ranking = sorted(
        scorer.finished_trials, key=lambda trial: (-scorer.compute_final_score(trial), trial.number)
    )
    other_trials = [trial for trial in trials if trial.state != "finished"]
    write_text_atomic(output_directory / "trials.csv", _format_csv(search, ranking + other_trials, scorer))
    state_counts = Counter(trial.state for trial in trials)
    print(
        f"\n{len(trials)} trial(s): " + ", ".join(f"{n} {state}" for state, n in state_counts.items()) + "."
    )
    if not ranking:
        return False
    if state_counts["failed"]:
        print(f"The most frequent failure, which --retry_failed retries: {find_most_frequent_cause(trials)}")
    _print_ranking(search, ranking[:MAX_PRINTED_TRIALS], scorer)

    best_trial, best_path = ranking[0], output_directory / "best.yaml"
    best_suite = make_best_suite(search, best_trial)
    write_text_atomic(best_path, dump_yaml(best_suite))
    print(
        f"All trials are in {output_directory / 'trials.csv'}. The best, {best_trial.name}, is {best_path}."
    )
    if (compared_count := len(ranking) + state_counts["pruned"]) > 1:
        seeds = str(best_suite["seeds"]).replace(" ", "")
        print(
            f"Its score is biased upward, as the best of {compared_count} trials on the same seeds. "
            "To report it, train on fresh seeds:\n ",
            shlex.join(["roundtrip", "run", "--config", str(best_path), "--seeds", seeds]),
        )
    return True


def find_most_frequent_cause(trials: list[Trial]) -> str:
    """Return the first of the most frequent failure causes of ``trials``, with the name of its trial."""
    failed_trials = [trial for trial in trials if trial.cause]
    causes = [str(trial.cause).partition(" (see ")[0] for trial in failed_trials]  # without the log's path
    trial = failed_trials[causes.index(Counter(causes).most_common(1)[0][0])]
    return f"{trial.name}: {trial.cause}"


def make_best_suite(search: Search, trial: Trial) -> Settings:
    """Return a suite that trains ``trial`` of ``search`` on unused seeds, in a directory of its own."""
    suite, configs = search.suite, search.make_configs(trial.parameters)
    leaves_by_task = {config["task"]: flatten_settings(config) for config in configs}
    first_leaves, *other_leaves = leaves_by_task.values()
    shared = {
        key: value
        for key, value in first_leaves.items()
        if key not in ("task", "variant") and all(leaves.get(key, ...) == value for leaves in other_leaves)
    }
    only = {}
    for config in configs:
        names = {"method": config["method"], "task": config["task"]}
        defaults = flatten_settings(apply_presets(merge_settings(shared, names))) | {
            "variant": config["variant"]
        }
        leaves = leaves_by_task[config["task"]]
        if overrides := {key: value for key, value in leaves.items() if defaults.get(key, ...) != value}:
            only[config["task"]] = merge_settings(overrides)
    unused_seeds = (seed for seed in count(min(max(suite.seeds), 2**31)) if seed not in suite.seeds)
    output_directory = suite.output_directory.resolve()
    return {
        "tasks": search.tasks,
        "seeds": list(islice(unused_seeds, max(MIN_FRESH_SEEDS, len(suite.seeds)))),
        "variants": {f"{configs[0]['variant'] or configs[0]['method']}-{trial.name}": {}},
        # Outside the search's directory, whose report would include every trial.
        "out": str(output_directory.with_name(f"{output_directory.name}-best")),
        **({"workers": suite.workers} if suite.slurm is None else {"slurm": suite.slurm or True}),
        **merge_settings(shared),
        **({"only": only} if only else {}),
    }


def _print_ranking(search: Search, ranking: list[Trial], scorer: Scorer) -> None:
    rows = [
        [
            str(rank),
            trial.name,
            f"{scorer.compute_final_score(trial):.5g}",
            _format_standard_error(search, trial, scorer),
            *(format_value(trial.parameters[key]) for key in search.space),
        ]
        for rank, trial in enumerate(ranking, start=1)
    ]
    print_table(["rank", "trial", "score", "standard error", *search.space], rows)
    definition = f"The score is the final return, averaged over {len(search.suite.seeds)} seed(s)"
    if scorer.is_standardized:
        definition += ", standardized per task over the finished trials (z-score), and averaged over tasks"
    print(f"{definition}.")


def _format_standard_error(search: Search, trial: Trial, scorer: Scorer) -> str:
    returns, seeds = trial.get_final_returns(), search.suite.seeds
    scores = [
        scorer.compute_score({(task, seed): returns[task, seed] for task in search.tasks}) for seed in seeds
    ]
    return f"{stdev(scores) / math.sqrt(len(seeds)):.2g}" if len(seeds) > 1 else ""


def _format_csv(search: Search, trials: list[Trial], scorer: Scorer) -> str:
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    return_columns = [f"return/{task}" for task in search.tasks]
    writer.writerow(["trial", "state", "score", *return_columns, *search.space, "pruned_step", "cause"])
    for trial in trials:
        is_finished = trial.state == "finished"
        task_means = average_over_seeds(trial.get_final_returns()) if is_finished else {}
        values = [trial.parameters[key] for key in search.space]
        writer.writerow(
            [
                trial.number,
                trial.state,
                scorer.compute_final_score(trial) if is_finished else None,
                *map(task_means.get, search.tasks),
                *(value if isinstance(value, str) else serialize_value(value) for value in values),
                trial.pruned_step,
                trial.cause,
            ]
        )
    return buffer.getvalue()
