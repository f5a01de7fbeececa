"""Train one run: ``python -m benchmarks.train --method playvirtual --task cartpole-swingup``."""

from benchmarks.console import is_help_requested, run_command, silence_lightning, suspend_gc
from benchmarks.runs.signals import exit_on_stop_signal, is_worker_rank


@exit_on_stop_signal()
def main(arguments: list[str]) -> int:
    with suspend_gc():
        from benchmarks.config.command_line import parse_command_line
        from benchmarks.config.lightning_cli import RunCLI, validate_configs
        from benchmarks.config.loading import read_settings
        from benchmarks.config.presets import apply_presets, merge_run_layers
        from benchmarks.runs.directory import RunDirectory, find_run_directory, is_run_config
        from benchmarks.runs.failures import call_and_report_failure, format_cause
        from benchmarks.runs.fitting import run_group_member, run_worker_rank
        from benchmarks.runs.rank_group import RankGroup, apply_torchrun_layout
        from benchmarks.runs.training import lock_and_train
        from datamodules.runtime.errors import UserError

    silence_lightning()

    def train_from_arguments() -> int:
        long_arguments = ["--help" if argument == "-h" else argument for argument in arguments]
        command = parse_command_line(long_arguments, ("help", "print_config"))
        layers = [
            RunDirectory(path.parent).read_config() if is_run_config(path) else read_settings(path)
            for path in command.files
        ]
        help_defaults = {"task": "cartpole-swingup"} if is_help_requested(arguments) else {}
        overrides = merge_run_layers(help_defaults, *layers, command.options)
        if command.flags:  # both flags print and exit
            RunCLI(apply_presets(overrides), [f"--{flag}" for flag in command.flags])

        group = RankGroup.from_environment(overrides)
        if group.index > 0:
            return run_group_member(group)
        try:
            [run] = validate_configs([apply_torchrun_layout(apply_presets(overrides))])
            run_directory = find_run_directory(run.settings, overrides.get("out"), command.files)
            return lock_and_train(run, run_directory, group)
        except Exception as error:
            group.send_exit_code(2 if isinstance(error, UserError) else 1, f"error: {format_cause(error)}")
            raise

    return call_and_report_failure(run_worker_rank if is_worker_rank() else train_from_arguments)


if __name__ == "__main__":
    run_command(main)
