"""Score files and run directories for the report's tests."""

import csv
import io

from benchmarks.config.settings import merge_settings
from benchmarks.reporting.grouping import build_comparisons
from benchmarks.reporting.options import ReportOptions
from benchmarks.reporting.records import read_records
from benchmarks.runs.directory import RunDirectory

DMC_PROTOCOL = {"action_repeat": 4, "image_size": 100, "frame_stack": 3, "camera": 0, "shadows": True}


def read_comparisons(*paths, **options):
    return build_comparisons(read_records(paths), ReportOptions(**options))


def write_score_file(directory, content, name="scores.csv"):
    (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory / name


def write_scores(directory, scores):
    """Write a score file from ``{(method, task): [score of each seed]}``."""
    output = io.StringIO()
    rows = [(*key, seed, score) for key, values in scores.items() for seed, score in enumerate(values)]
    csv.writer(output).writerows([("method", "task", "seed", "score"), *rows])
    return write_score_file(directory, output.getvalue())


def write_run(
    output_directory, variant, seed, score, steps=100_000, status="finished", task="cheetah-run", **overrides
):
    """Write a DMC run directory with a minimal config. Its score at 100k steps is a tenth of that at 500k."""
    names = {"method": "spr", "variant": variant, "task": task, "seed": seed, "steps": steps}
    settings = merge_settings(names, {"env": DMC_PROTOCOL, "evaluation.episodes": 10}, overrides)
    return write_run_from_settings(output_directory, settings, score, status)


def write_run_from_settings(output_directory, settings, score, status="finished"):
    run_directory = RunDirectory.from_settings(output_directory, settings)
    run_directory.write_config(settings)
    scores = {100_000: score / 10} | {settings["steps"]: score}
    rows = "".join(f"{step},{value},{step / 100}\n" for step, value in scores.items())
    # The last line is incomplete, as while a run is writing it.
    (run_directory.path / "metrics.csv").write_text(f"env_steps,eval/return,wall_seconds\n0,1,\n{rows}60")
    if status:
        run_directory.write_result(
            {
                "status": status,
                "env_steps": settings["steps"],
                "score": score,
                "evaluations": [
                    {"env_steps": step, "returns": [value - 1, value + 1]} for step, value in scores.items()
                ],
                "versions": {"source_sha256": f"v{settings['seed'] // 3}"},
            }
        )
    return run_directory
