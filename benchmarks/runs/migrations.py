"""Upgrades the settings that an earlier release stored in ``config.yaml`` or ``policy.pt``."""

from typing import Any, NamedTuple

from benchmarks.config.settings import Settings, flatten_settings, merge_settings


class AddedSetting(NamedTuple):
    """An option that stored runs may lack.

    Attributes:
        key: The dotted name of the option.
        old_value: The value that reproduces a run stored without ``key``. It may differ from the default.
        sibling_keys: Options of format 1 that exist together in exactly those runs to which the row applies.
            They identify the agent and task classes without importing a class that a stored file names.
        absent_keys: Options that none of those runs has.
    """

    key: str
    old_value: Any
    sibling_keys: tuple[str, ...] = ()
    absent_keys: tuple[str, ...] = ()


RAINBOW_KEY, GYMNASIUM_KEY = "model.return_steps", "env.clip_rewards"
STATE_AGENT_KEYS = ("model.target_entropy", "model.particles", "model.stage_length")
ATARI_OPTIONS = {
    "env.frame_height": 84,
    "env.frame_width": 84,
    "env.interpolation": "bilinear",
    "env.grayscale": True,
    "env.zero_padding": True,
    "env.max_noops": 30,
    "env.noop_frames": 1,
    "env.terminal_on_life_loss": True,
}

ADDED_SETTINGS = [
    AddedSetting("model.rollout_criterion", "length", ("model.forward_length", "model.real_ratio")),
    AddedSetting(
        "model.truncation",
        {"max_length": 10, "threshold_quantile": 0.95, "threshold_scale": 1.0, "match_length": False},
        ("model.forward_length", "model.real_ratio"),
    ),
    AddedSetting("env.pixels", True, ("env.shadows",)),
    *(AddedSetting("model.encoder", None, (key,)) for key in (RAINBOW_KEY, "model.crop_size")),
    AddedSetting("model.bfloat16", False, (RAINBOW_KEY,)),
    AddedSetting("model.architecture.initializer", "default", (RAINBOW_KEY,)),
    AddedSetting("model.architecture.dynamics_batch_norm", True, (RAINBOW_KEY,)),
    AddedSetting("model.architecture.projection", "streams", (RAINBOW_KEY,)),
    AddedSetting("model.architecture.rescale_epsilon", 0.0, (RAINBOW_KEY,)),
    AddedSetting("model.symmetric_shift", True, (RAINBOW_KEY,)),
    AddedSetting("model.weight_decay", 0.0, (RAINBOW_KEY,)),
    AddedSetting(
        "model.annealing",
        {"initial_return_steps": None, "initial_discount": None, "update_count": 10_000},
        (RAINBOW_KEY,),
    ),
    AddedSetting("model.bootstrap_offset", 0, (RAINBOW_KEY,)),
    AddedSetting("model.resets", {"period": None, "last_step": None, "shrink_factor": 0.5}, (RAINBOW_KEY,)),
    AddedSetting("model.single_target", False, (RAINBOW_KEY,)),
    AddedSetting("model.target_acts", False, (RAINBOW_KEY,)),
    *(AddedSetting(*option, ("env.max_steps",), (GYMNASIUM_KEY,)) for option in ATARI_OPTIONS.items()),
    AddedSetting("env.observation_key", None, (GYMNASIUM_KEY,)),
    AddedSetting("env.flatten", False, (GYMNASIUM_KEY,)),
    *(AddedSetting("env.flatten", True, (GYMNASIUM_KEY, key)) for key in STATE_AGENT_KEYS),
    AddedSetting("logging.entity", None, ("logging.project",)),
    AddedSetting("logging.tags", None, ("logging.project",)),
    AddedSetting("logging.video", False, ("logging.project",)),
]
"""Every new option needs a row, which ``test_format1.py`` enforces. A later row overrides an earlier one."""

MOVED_IMPORT_PATHS = {
    "modules.bmpo.BMPO": "modules.BMPO",
    "modules.mbpo.MBPO": "modules.MBPO",
    "modules.pets.PETS": "modules.PETS",
    "modules.playvirtual.PlayVirtualRainbow": "modules.PlayVirtualRainbow",
    "modules.playvirtual.PlayVirtualSAC": "modules.PlayVirtualSAC",
    "modules.rainbow.Rainbow": "modules.Rainbow",
    "modules.sac.PixelSAC": "modules.PixelSAC",
    "modules.slbo.SLBO": "modules.SLBO",
    "modules.spr.SPRRainbow": "modules.SPRRainbow",
    "modules.spr.SPRSAC": "modules.SPRSAC",
    "modules.state_sac.StateSAC": "modules.StateSAC",
    "datamodules.envs.mujoco.ant_has_fallen": "datamodules.envs.mujoco.is_ant_terminal",
    "datamodules.envs.mujoco.hopper_has_fallen": "datamodules.envs.mujoco.is_hopper_terminal",
    "datamodules.envs.mujoco.walker_has_fallen": "datamodules.envs.mujoco.is_walker_terminal",
}
"""The current import path of each class or function that has moved since a release."""

IMPORT_PATH_KEYS = ("agent", "class_path", "termination_rule")


def migrate_settings(stored: Settings) -> Settings:
    """Return ``stored`` with current import paths, and the old value of each applicable missing option."""
    stored_keys = flatten_settings(stored).keys()
    missing = {
        setting.key: setting.old_value
        for setting in ADDED_SETTINGS
        if stored_keys >= set(setting.sibling_keys)
        and not any(setting.key.startswith(f"{key}.") for key in stored_keys)  # a scalar stays invalid
        and stored_keys.isdisjoint(setting.absent_keys)
        and not any(f"{key}.".startswith(f"{setting.key}.") for key in stored_keys)
    }
    return merge_settings(_migrate_import_paths(stored), missing)


def _migrate_import_paths(value: Any, key: str = "") -> Any:
    """Apply ``MOVED_IMPORT_PATHS`` recursively to ``value``, which is stored under ``key``."""
    if isinstance(value, dict):
        return {name: _migrate_import_paths(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_migrate_import_paths(item) for item in value]
    if isinstance(value, str) and key in IMPORT_PATH_KEYS:
        return MOVED_IMPORT_PATHS.get(value.replace(":", "."), value)
    return value
