"""Export a trained policy to ONNX, or its episodes as a local Minari dataset."""

import logging
import os
import signal
import sys
import warnings
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.console import enable_user_modules, is_help_requested, make_parser, run_command, suspend_gc

if TYPE_CHECKING:
    from jsonargparse import ArgumentParser, Namespace

    from benchmarks.policy import Policy

MODULES_BY_EXTRA = {"onnx": ("onnx", "onnxruntime", "onnxscript"), "minari": ("minari", "h5py", "PIL")}
"""The modules that each format requires. Its option and its extra have the same name."""


def build_parser() -> "ArgumentParser":
    """Define the command's options."""
    parser = make_parser("roundtrip export", __doc__)
    add = parser.add_argument
    add("run", type=str, nargs=1, metavar="RUN", help="A run directory, or its policy.pt.")
    add("--onnx", type=str, metavar="FILE", help="Write the greedy policy to an .onnx file.")
    add("--minari", type=str, metavar="ID", help="Write episodes to the new dataset [NAMESPACE/]NAME-vN.")
    add("--episodes", type=int, metavar="N", help="The dataset's number of episodes. By default, the run's.")
    add("--seed", type=int, metavar="N", help="The seed of the dataset's episodes. By default, the run's.")
    add("--trust", action="store_true", help="Import the modules that the file names, and accept any value.")
    return parser


def main(arguments: list[str]) -> int:
    parser = build_parser()
    if is_help_requested(arguments):
        parser.print_help()
        return 0
    with suspend_gc():
        import torch

        from benchmarks.config.command_line import parse_command_options
        from benchmarks.policy import load_policy

    options = parse_command_options(parser, arguments)
    _validate_options(options)
    if options.trust:
        enable_user_modules()
    policy = load_policy(Path(options.run[0]).expanduser(), trust=options.trust)
    torch.set_num_threads(1)  # the batches are too small for more
    if options.onnx is not None:
        _export_onnx(policy, Path(options.onnx).expanduser())
    if options.minari is not None:
        _export_minari(policy, options)
    return 0


def _validate_options(options: "Namespace") -> None:
    from datamodules.runtime.errors import UserError, validate_range

    if options.onnx is None and options.minari is None:
        raise UserError("Name what to export: --onnx FILE, --minari ID, or both.")
    if options.minari is None and (options.episodes, options.seed) != (None, None):
        raise UserError("--episodes and --seed apply only to --minari.")
    validate_range(1, episodes=options.episodes)
    for extra, modules in MODULES_BY_EXTRA.items():
        if options[extra] is not None and (missing := [name for name in modules if not find_spec(name)]):
            raise UserError(f"--{extra} requires {missing[0]}: pip install 'roundtrip-rl[{extra}]'")


def _export_onnx(policy: "Policy", path: Path) -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime otherwise uploads usage events
    with suspend_gc():
        from benchmarks.analysis.onnx_export import OBSERVATION_COUNT, export_policy

    for logger_name in "torch.onnx", "torch.export", "onnxscript":  # their warnings concern their internals
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    with suspend_gc(), warnings.catch_warnings(action="ignore", category=FutureWarning):
        mismatch_count, max_error = export_policy(policy, path)
    agreement = (
        f"selects PyTorch's action on {OBSERVATION_COUNT - mismatch_count} of"
        if policy.agent.spec.discrete
        else f"differs from PyTorch by at most {max_error:.1e} on"
    )
    print(f"Wrote {path}. onnxruntime {agreement} {OBSERVATION_COUNT} real observations.")


def _export_minari(policy: "Policy", options: "Namespace") -> None:
    from benchmarks.analysis.minari_export import export_dataset

    episode_count = options.episodes or policy.settings["evaluation"]["episodes"]
    seed = policy.settings["seed"] if options.seed is None else options.seed
    with ExitStack() as cleanup:  # SystemExit lets the export delete its temporary directory
        previous_handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        cleanup.callback(signal.signal, signal.SIGTERM, previous_handler)
        summary = export_dataset(policy, options.minari, episode_count, seed)
    print(
        f"Wrote {episode_count:,} episode(s), with {summary.step_count:,} steps and mean return "
        f"{summary.mean_return:.4f}, to {summary.path}."
    )


if __name__ == "__main__":
    run_command(main, import_user_modules=False)
