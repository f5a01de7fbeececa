"""The video of a policy's first evaluation episode."""

import imageio_ffmpeg
import numpy as np

from benchmarks.policy import load_policy
from benchmarks.runs.video import write_policy_video
from datamodules.runtime.seeding import derive_seed
from tests.helpers.stored_policies import get_stored_run


def test_video_has_one_frame_per_step_of_the_first_evaluation_episode(tmp_path):
    policy, path = load_policy(get_stored_run("playvirtual/breakout")), tmp_path / "policy.gif"
    episode = write_policy_video(path, policy.agent, policy.task, seed=3, env_steps=40)
    _, *frames = imageio_ffmpeg.read_frames(str(path))
    assert episode.done and episode.seed == derive_seed(3, "evaluation", 40, 0)
    assert abs(len(frames) - len(episode.actions)) <= 1 and np.frombuffer(frames[0], np.uint8).any()
