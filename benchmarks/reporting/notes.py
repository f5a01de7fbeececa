"""The prose of a report section: the evaluation protocol and the warnings."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from benchmarks.reporting.comparison import MAX_METHODS_FOR_ALL_PAIRS, Comparison
from benchmarks.reporting.cross_task import CrossTaskComparison
from benchmarks.reporting.protocol_checks import describe_protocol_differences
from benchmarks.reporting.published import load_published_scores
from benchmarks.reporting.records import group_records
from benchmarks.reporting.significance import SIGNIFICANCE_LEVEL, compute_min_p_value


def describe_protocol(comparison: Comparison) -> str:
    """Return how the scores of ``comparison`` were measured, and with how many seeds."""
    sentences = []
    if episode_counts := [record.episodes for record in comparison.records if record.episodes]:
        episodes = format_count(episode_counts, "episode")
        sentences.append(
            f"A score is the mean return of a run's final policy, not its best, over {episodes}."
        )
    if score_files := {record.source for record in comparison.records if record.line_number}:
        file_names = ", ".join(sorted(path.name for path in score_files))
        sentences.append(f"Scores from {file_names} are assumed to have this budget and protocol.")
    if comparison.scores:
        seeds = format_count(map(len, comparison.scores.values()), "seed")
        sentences.append(f"Each method has {seeds} on each task.")
    if isinstance(comparison, CrossTaskComparison):
        sentences += [comparison.describe_normalization(), "Significance is tested in each task's section."]
    return " ".join(sentences)


def collect_warnings(comparison: Comparison) -> Iterator[str]:
    """Yield a warning for each missing result of ``comparison`` and each limit on its interpretation."""
    yield from _collect_task_warnings(comparison)
    yield from _collect_method_warnings(comparison)
    yield from _collect_pair_warnings(comparison)
    yield from _collect_protocol_warnings(comparison)
    if len(versions := {record.source_hash for record in comparison.records if record.source_hash}) > 1:
        yield f"These runs used {len(versions)} different versions of the source code."


def format_count(counts: Iterable[int], noun: str) -> str:
    """Return the range of ``counts`` followed by ``noun``, such as ``1 seed`` or ``3 to 5 seeds``."""
    count_range = format_range(counts)
    return f"{count_range} {noun}" + "s" * (count_range != "1")


def format_range(counts: Iterable[int]) -> str:
    minimum, *others = sorted(set(counts))
    return f"{minimum} to {others[-1]}" if others else str(minimum)


def _collect_task_warnings(comparison: Comparison) -> Iterator[str]:
    if comparison.missing_tasks:
        yield (
            f"These aggregates cover {comparison.coverage}, not the whole benchmark. "
            f"Missing: {', '.join(comparison.missing_tasks)}."
        )
    if comparison.extra_tasks:
        yield f"These aggregates include tasks outside the benchmark: {', '.join(comparison.extra_tasks)}."
    if not comparison.is_normalized and comparison.records[0].family == "atari":
        yield f"{comparison.subject} is not an Atari-100k game, so it is excluded from the Atari aggregates."
    for task, suggestion in comparison.suggested_tasks.items():
        yield f"Unknown task '{task}' is reported in a separate section. Did you mean '{suggestion}'?"
    if isinstance(comparison, CrossTaskComparison) and comparison.omitted_tasks:
        yield (
            f"Omitted, since the runs define no normalization range: {', '.join(comparison.omitted_tasks)}. "
            "A range requires different scores from two methods, or the option score_ranges."
        )


def _collect_method_warnings(comparison: Comparison) -> Iterator[str]:
    get_label = comparison.get_label
    if comparison.excluded_methods:
        yield (
            f"Omitted by the report's options: {', '.join(comparison.excluded_methods)}. The p-values are "
            "corrected for the reported methods only, so they assume a selection independent of the scores."
        )
    unscored_records = (record for record in comparison.records if record.score is None)
    groups = group_records(unscored_records, lambda record: (record.status, record.method))
    for (status, method), group in groups.items():
        descriptions = []
        for task, records in group_records(group, lambda record: record.task).items():
            seeds = sorted((record.seed for record in records), key=lambda seed: seed.zfill(20))
            descriptions.append(f"{get_label(task)} seed {', '.join(seeds)}")
        yield f"{status.capitalize()}, and excluded: {get_label(method)} on {'; '.join(descriptions)}."
    for method in comparison.methods:
        counts = {
            get_label(task): len(comparison.scores.get((method, task), ())) for task in comparison.tasks
        }
        max_count = max(counts.values())
        if missing_tasks := [task for task, count in counts.items() if not count]:
            yield f"{get_label(method)} has no aggregates: it has no score on {', '.join(missing_tasks)}."
        elif partial_tasks := [f"{task} ({count})" for task, count in counts.items() if count < max_count]:
            yield f"{get_label(method)} has fewer than {max_count} seeds on {', '.join(partial_tasks)}."
    if labels := [get_label(name) for name, row in comparison.aggregates.items() if row["iqm"].low is None]:
        yield f"No intervals for {', '.join(labels)}: an interval requires two seeds on every task."


def _collect_protocol_warnings(comparison: Comparison) -> Iterator[str]:
    deviations = {method: ", ".join(keys) for method, keys in comparison.protocol_deviations.items()}
    if deviations and comparison.steps in set(load_published_scores()["env_steps"]):
        yield (
            "Published scores are omitted, since some runs differ from their method's protocol. "
            f"{_format_by_method(comparison, deviations)}"
        )
    differences = describe_protocol_differences(comparison.benchmark_runs)
    if differences and (len(comparison.methods) > 1 or not comparison.published.empty):
        yield (
            "Some methods have their own protocol, which differs from the benchmark's. "
            f"{_format_by_method(comparison, differences)}"
        )


def _format_by_method(comparison: Comparison, texts: dict[str, str]) -> str:
    """Return one sentence for each distinct value of ``texts``, which names the methods that have it."""
    labels_by_text = defaultdict(list)
    for method in comparison.methods:
        if method in texts:
            labels_by_text[texts[method]].append(comparison.get_label(method))
    return " ".join(f"For {', '.join(labels)}: {text}." for text, labels in labels_by_text.items())


def _collect_pair_warnings(comparison: Comparison) -> Iterator[str]:
    if comparison.pairs and len(comparison.complete_scores) > MAX_METHODS_FOR_ALL_PAIRS:
        yield f"With over {MAX_METHODS_FOR_ALL_PAIRS} methods, only pairs with the highest IQM are tested."
    if not (pairs := [pair for pair in comparison.pairs if not comparison.is_significantly_better(pair)]):
        return
    descriptions = (" and ".join(map(comparison.get_label, pair)) for pair in pairs)
    yield f"The permutation test cannot separate {'; '.join(descriptions)}."
    min_p_value = min(compute_min_p_value(*comparison.get_pair_scores(pair)) for pair in pairs)
    if pairs == comparison.pairs and min_p_value * comparison.report_pair_count > SIGNIFICANCE_LEVEL:
        yield (
            "There are too few seeds for a difference of any size to be significant in a report of "
            f"{format_count([comparison.report_pair_count], 'pair')}."
        )
