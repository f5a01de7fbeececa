"""Evaluate a trained policy. By default it repeats the run's final evaluation, and reproduces its score."""

from argparse import SUPPRESS
from contextlib import closing
from pathlib import Path
from statistics import fmean, pstdev
from typing import TYPE_CHECKING

from benchmarks.console import enable_user_modules, is_help_requested, make_parser, run_command, suspend_gc

if TYPE_CHECKING:
    from jsonargparse import ArgumentParser, Namespace

    from benchmarks.config.settings import Settings
    from benchmarks.policy import Policy
    from datamodules import Task


def build_parser() -> "ArgumentParser":
    """Define the command's options."""
    parser = make_parser("roundtrip evaluate", __doc__)
    add = parser.add_argument
    add("run", type=str, nargs=1, metavar="RUN", help="A run directory, or its policy.pt.")
    add("--episodes", type=int, metavar="N", help="The number of episodes. By default, the run's.")
    add("--seed", type=int, metavar="N", help="The seed of the episodes. By default, the run's.")
    add("--task", type=str, metavar="NAME", help="Evaluate on another task with the same spaces.")
    add("--env.OPTION", default=SUPPRESS, metavar="VALUE", help="Change an option, as in --env.camera 1.")
    add("--video", type=str, metavar="FILE", help="Also write the first episode to an .mp4 or .gif file.")
    add("--rollouts", type=str, metavar="FILE", help="Also draw model rollouts to a .png, .pdf or .svg file.")
    add("--trust", action="store_true", help="Import the modules that the file names, and accept any value.")
    return parser


def main(arguments: list[str]) -> int:
    parser = build_parser()
    if is_help_requested(arguments):
        parser.print_help()
        return 0
    with suspend_gc():
        import torch

        from benchmarks.policy import load_policy
        from datamodules.envs.env_pool import EnvPool
        from datamodules.envs.evaluation import run_evaluation_episodes

    options, env_overrides = _parse_options(parser, arguments)
    if options.trust:
        enable_user_modules()
    policy = load_policy(Path(options.run[0]).expanduser(), trust=options.trust)
    settings, task = policy.settings, _select_task(policy, options.task, env_overrides)
    video = None
    if options.video is not None:
        from benchmarks.runs.video import VideoWriter  # imports imageio-ffmpeg

        video = VideoWriter(Path(options.video).expanduser(), task)

    # Floating-point results, and therefore the episodes, depend on the device and on the number of threads.
    if settings["trainer"]["accelerator"] != "cpu" and torch.cuda.is_available():
        policy.agent.cuda()
    torch.set_num_threads(settings["threads"])
    episode_count = options.episodes or settings["evaluation"]["episodes"]
    seed = settings["seed"] if options.seed is None else options.seed
    if options.rollouts is not None:  # first, so that a refusal does not wait for the evaluation
        from benchmarks.analysis.rollout_figure import write_rollout_figure  # imports Matplotlib

        write_rollout_figure(Path(options.rollouts).expanduser(), policy, task, seed)
        print(f"Wrote the model's rollouts to {options.rollouts}.")
    with closing(EnvPool(task, episode_count)) as env_pool:
        episodes = run_evaluation_episodes(policy.agent, env_pool, episode_count, seed, settings["steps"])
    assert episodes is not None
    returns = [episode.episode_return for episode in episodes]
    print(
        f"Scored {fmean(returns):.4f} ± {pstdev(returns):.4f} over {len(returns)} episode(s) of {task.name}."
    )
    if video:
        video.write_episode(episodes[0])
        print(f"Wrote the first episode, with return {returns[0]:.1f}, to {video.path}.")
    return 0


def _parse_options(parser: "ArgumentParser", arguments: list[str]) -> tuple["Namespace", "Settings"]:
    """Return the options of ``parser``, and the ``--env.*`` options among ``arguments``."""
    from benchmarks.config.command_line import parse_suite_command
    from datamodules.runtime.errors import UserError, make_unknown_name_error, validate_range

    options, command_line = parse_suite_command(parser, arguments)
    if unknown_keys := ["config"] * len(command_line.files) + [
        key for key in command_line.options if key != "env"
    ]:
        raise make_unknown_name_error("option", unknown_keys[0], [*options.keys(), "env"])
    env_overrides = command_line.options.get("env", {})
    if not isinstance(env_overrides, dict):
        raise UserError(f"env must be a mapping of options, not {env_overrides!r:.80}.")
    validate_range(1, episodes=options.episodes)
    return options, env_overrides


def _select_task(policy: "Policy", name: str | None, env_overrides: "Settings") -> "Task":
    """Return the task of ``policy`` with ``name`` and ``env_overrides``, and print how they change it."""
    from benchmarks.analysis.task_overrides import describe_differences, override_task, validate_spaces

    if name is None and not env_overrides:
        return policy.task
    task = override_task(policy.task, name, env_overrides)
    validate_spaces(task, policy.agent.spec)
    if differences := describe_differences(task, policy.task):
        print(f"The environment differs from the run's: {'; '.join(differences)}.")
    return task


if __name__ == "__main__":
    run_command(main, import_user_modules=False)
