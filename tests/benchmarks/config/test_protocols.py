"""A preset's ``protocol`` section, its ``"*"`` task section, and the family options that its agent lacks."""

import pytest

from benchmarks.config import presets
from benchmarks.config.presets import apply_presets, find_method, get_smoke_sizes
from benchmarks.config.protocols import get_benchmark_protocol
from benchmarks.config.settings import flatten_settings
from datamodules.runtime.errors import UserError
from modules import Agent, PixelSAC

PRESET = {
    "agent": f"{__name__}.AgentWithoutLearningRate",
    "env.image_size": 64,
    "protocol": {"env.image_size": [64]},
    "tasks": {"*": {"env.action_repeat": 2, "data.warmup": 5000}, "finger-spin": {"env.action_repeat": 1}},
}


class AgentWithoutLearningRate(Agent):
    def __init__(self, spec, hidden_dim: int = 4, **kwargs):
        super().__init__(spec, **kwargs)

    act = learn = build_optimizers = make_sampler = PixelSAC.act  # never called: no instance is built


@pytest.fixture
def replaced_presets(monkeypatch):
    """Replace the packaged preset of rad, which rad_translate extends, with ``PRESET``."""
    load_file = presets._load_packaged_file
    monkeypatch.setattr(
        presets, "_load_packaged_file", lambda path: PRESET if path.endswith("/rad.yaml") else load_file(path)
    )


@pytest.mark.parametrize("method", ["rad", "rad_translate"])
@pytest.mark.parametrize(("task", "action_repeat"), [("cartpole-swingup", 2), ("finger-spin", 1)])
def test_wildcard_section_is_between_family_and_named_tasks(replaced_presets, method, task, action_repeat):
    settings = apply_presets({"method": method, "task": task})
    assert (settings["env"]["action_repeat"], settings["data"]["warmup"]) == (action_repeat, 5000)
    assert not settings.keys() & {"protocol", "tasks"}
    protocol = get_benchmark_protocol("dmc", task, method)
    assert (protocol["env.action_repeat"], protocol["env.image_size"]) == ([action_repeat], [64])
    assert protocol["evaluation.episodes"] == [10]
    assert get_benchmark_protocol("dmc", task, "spr") == get_benchmark_protocol("dmc", task) != protocol


def test_family_model_options_apply_only_if_the_agent_has_them(replaced_presets):
    assert "model" not in apply_presets({"method": "rad", "task": "cheetah-run"})
    assert get_smoke_sizes("dmc", "rad")["model"] == {"hidden_dim": 32}
    assert apply_presets({"method": "spr", "task": "cheetah-run"})["model"]["learning_rate"] == 2e-4


def test_preset_file_changes_the_protocol_only_through_its_protocol_section(tmp_path):
    path = tmp_path / "small.yaml"
    path.write_text(
        "extends: spr\nprotocol: {env.image_size: [64]}\n"
        "tasks: {'*': {env.action_repeat: 1, steps: 8}, walker-walk: {steps: 16}}"
    )
    for task, steps in ("cheetah-run", 8), ("walker-walk", 16):
        settings = flatten_settings(apply_presets({"method": str(path), "task": task}))
        assert (settings["env.action_repeat"], settings["steps"]) == (1, steps)
        assert not any(key.startswith("protocol") for key in settings)
    protocol = get_benchmark_protocol("dmc", "cheetah-run", find_method(str(path), "dmc"))
    assert (protocol["env.image_size"], protocol["env.action_repeat"]) == ([64], [4])


@pytest.mark.parametrize("section", ["{env.image_size: 64}", "{env.image_size: []}", "[64]"])
def test_malformed_protocol_is_rejected(section, tmp_path):
    (tmp_path / "small.yaml").write_text(f"extends: spr\nprotocol: {section}")
    with pytest.raises(UserError, match=r"protocol in .*small\.yaml must map options to lists"):
        find_method(str(tmp_path / "small.yaml"), "dmc")
