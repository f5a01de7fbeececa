"""Records an episode as a video file."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from imageio_ffmpeg import write_frames

from datamodules import Task
from datamodules.envs.env_pool import EnvPool
from datamodules.envs.episode import Episode
from datamodules.envs.evaluation import EvaluatedPolicy, run_evaluation_episodes
from datamodules.runtime.errors import UserError

FFMPEG_OPTIONS_BY_SUFFIX: dict[str, dict[str, Any]] = {
    ".mp4": {"macro_block_size": 2},
    ".gif": {"codec": "gif", "pix_fmt_out": "rgb8", "macro_block_size": 1},
}
MAX_FPS = 50
"""Video players slow down GIFs with a higher frame rate, so frames are skipped to stay within it."""


class VideoWriter:
    """Writes an episode of ``task`` to ``path``. The constructor validates the suffix and the renderer."""

    def __init__(self, path: Path, task: Task) -> None:
        if path.suffix.lower() not in FFMPEG_OPTIONS_BY_SUFFIX:
            raise UserError(f"The video path must end in .mp4 or .gif, not {path}.")
        self.path, self.env = path, task.make_render_env()

    def write_episode(self, recorded_episode: Episode) -> None:
        """Replay ``recorded_episode`` from its seed and actions, and encode one frame at a time."""
        fps = self.env.metadata.get("render_fps") or 30
        frame_stride = -(-fps // MAX_FPS)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.open("ab").close()  # unlike ffmpeg, this raises OSError if the path is not writable
        with self.env:
            episode, options = (
                Episode(self.env, recorded_episode.seed),
                FFMPEG_OPTIONS_BY_SUFFIX[self.path.suffix.lower()],
            )
            height, width, _ = self._render_frame().shape
            with closing(
                write_frames(str(self.path.resolve()), (width, height), fps=fps / frame_stride, **options)
            ) as writer:
                next(writer)
                for step, action in enumerate(recorded_episode.actions):
                    if step % frame_stride == 0:
                        writer.send(self._render_frame())
                    episode.step(action)

    def _render_frame(self) -> np.ndarray:
        return np.ascontiguousarray(self.env.render())


def write_policy_video(path: Path, agent: EvaluatedPolicy, task: Task, seed: int, env_steps: int) -> Episode:
    """Run the first episode of an evaluation, write it to ``path``, and return it.

    Args:
        path: The video file: ``.mp4`` or ``.gif``.
        agent: The agent, which acts without exploration.
        task: The task of the episode.
        seed: The seed of the run.
        env_steps: The training step of the evaluation.
    """
    writer = VideoWriter(path, task)
    with closing(EnvPool(task, episode_count=1)) as env_pool:
        episodes = run_evaluation_episodes(agent, env_pool, 1, seed, env_steps)
    assert episodes is not None
    writer.write_episode(episodes[0])
    return episodes[0]
