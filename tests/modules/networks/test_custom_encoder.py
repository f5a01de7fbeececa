"""``model.encoder`` on both learners from pixels."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn

from benchmarks import train
from benchmarks.policy import load_policy
from callbacks import CycleWarmup, Evaluation
from datamodules import EnvSpec, ReplayDataModule, StepContext
from datamodules.runtime.errors import UserError
from examples.encoder import PatchEncoder
from modules import PixelSAC, Rainbow
from modules.acceleration.executor import Executor
from modules.acceleration.kernels import KernelSettings
from modules.networks import Encoder, ImpalaEncoder, augmentation
from modules.networks.custom_encoder import EncoderAdapter
from modules.networks.dynamics import ConvDynamics
from modules.objectives import EncDecInv, MapContrastive, Reconstruction
from tests.helpers.encoders import (
    SHARED_CASES,
    BatchNormEncoder,
    FlatEncoder,
    make_encoder_agent,
    train_shared_case,
)
from tests.helpers.graph_cases import train_case
from tests.helpers.toys import SPECS, ToyTask, fit_agent, make_random_replay_buffer, train_on_random_data

SmallImpala = partial(ImpalaEncoder, (4, 4), 1)
parametrize_family = pytest.mark.parametrize("family", SPECS)


class FunctionEncoder(Encoder):
    """Applies ``function`` to the output of one convolution."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def build(self, channels, image_size):
        self.conv = nn.Conv2d(channels, 4, 4, 4)

    def forward(self, images):
        return self.function(self.conv(images))


def normalize_on_host(x):
    return x / 2 if x.max() > 1 else x


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("make_encoder", "output_shape"),
    [
        (SmallImpala, (5, 5, 4)),
        (BatchNormEncoder, (4, 2, 4)),
        (FlatEncoder, (1, 1, 12)),
        (partial(FunctionEncoder, normalize_on_host), (5, 5, 4)),
    ],
)
def test_output_shape_is_inferred(make_encoder, output_shape, device):
    with torch.device(device):
        agent = make_encoder_agent(make_encoder, SPECS["atari"])
    assert agent.representation.latent_shape == output_shape
    assert {parameter.device.type for parameter in agent.parameters()} == {device}


def test_adapter_changes_neither_the_values_nor_the_images_nor_the_statistics():
    images = torch.rand(3, 2, 20, 20)
    original_images, adapter = images.clone(), EncoderAdapter(BatchNormEncoder(), 2, 20)
    assert adapter.encoder.layers[1].num_batches_tracked == 0
    torch.testing.assert_close(adapter(images), adapter.encoder(images).permute(0, 2, 3, 1))
    EncoderAdapter(FlatEncoder(), 2, 20)(images)
    assert images.equal(original_images)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (nn.Dropout(0.1), "samples random numbers"),
        (nn.Flatten(2), r"for N=2 it returns \[2, 4, 25\]"),
        (lambda x: (x, x), "returns a tuple"),
        (lambda x: x.view(7, 9), r"fails on images of shape \[2, 1, 20, 20\]. RuntimeError: shape"),
    ],
)
def test_unsupported_encoder_is_rejected(function, message, device):
    with pytest.raises(UserError, match=message), torch.device(device):
        Rainbow(SPECS["atari"], encoder=FunctionEncoder(function))


def test_encoder_must_be_a_new_instance_and_requires_images():
    Rainbow(SPECS["atari"], encoder=(encoder := SmallImpala()))
    with pytest.raises(UserError, match="belongs to another agent"):
        Rainbow(SPECS["atari"], encoder=encoder)
    with pytest.raises(UserError, match=r"instance of modules\.networks\.Encoder, not a Conv2d"):
        Rainbow(SPECS["atari"], encoder=nn.Conv2d(1, 1, 1))
    with pytest.raises(UserError, match=r"model\.encoder requires images"):
        Rainbow(EnvSpec((4,), 2, discrete=True), encoder=SmallImpala())


@parametrize_family
def test_options_of_the_replaced_convolutions_cause_a_warning(family):
    with pytest.warns(UserWarning, match=r"model\.strides=\[2, 2\] does not apply") as records:
        make_encoder_agent(SmallImpala, SPECS[family], strides=[2, 2])
    assert len(records) == 1


@parametrize_family
def test_only_trainable_parameters_change(family):
    agent = make_encoder_agent(FlatEncoder, SPECS[family])
    encoder = agent.representation.encoder.convs.encoder
    initial_weights = {name: weight.clone() for name, weight in encoder.named_parameters()}
    train_on_random_data(agent, 2)
    changed = {name for name, weight in encoder.named_parameters() if not weight.equal(initial_weights[name])}
    assert changed == {"linear.weight", "linear.bias"}


@pytest.mark.parametrize(
    ("family", "objective_class"), [("dmc", Reconstruction), ("dmc", EncDecInv), ("atari", MapContrastive)]
)
def test_batch_statistics_do_not_depend_on_the_chunk_size(family, objective_class, monkeypatch):
    def train_agent():
        torch.manual_seed(0)
        agent = make_encoder_agent(BatchNormEncoder, SPECS[family], objectives={"extra": objective_class()})
        return train_on_random_data(agent, 2), agent.state_dict()

    expected = train_agent()
    monkeypatch.setattr(augmentation, "CHUNK_ELEMENT_COUNT", 2 * 20 * 20)
    assert_identical(train_agent(), expected)
    assert make_encoder_agent(PatchEncoder, SPECS[family]).representation.augmentation.allow_chunks


@parametrize_family
def test_acting_uses_the_running_statistics_without_updating_them(family):
    agent = make_encoder_agent(BatchNormEncoder, SPECS[family])
    norm = agent.representation.encoder.convs.encoder.layers[1]
    observations = torch.randint(256, (3, 1, 20, 20), dtype=torch.uint8)
    for explore in False, True:
        agent.act(observations, torch.Generator(), explore)
    assert norm.num_batches_tracked == 0 and norm.training


@pytest.mark.parametrize("task", ["reach", pytest.param("catch", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "make_encoder", [BatchNormEncoder, pytest.param(SmallImpala, marks=pytest.mark.slow)]
)
def test_emulated_graphs_train_and_resume_identically_to_eager_code(task, make_encoder, tmp_path):
    make_agent = partial(make_encoder_agent, make_encoder)
    agents, actual = train_case(task, make_agent, "emulate", checkpoint_directory=tmp_path)
    assert_identical(actual, train_case(task, make_agent, False)[1])
    for acceleration in (agent.describe_acceleration() for agent in agents):
        assert (acceleration["cuda_graph"], acceleration["fallback_reasons"]) == ("emulate", [])


def learn_with_kernels(make_encoder, family, kernels):
    torch.manual_seed(0)
    agent = make_encoder_agent(make_encoder, SPECS[family])
    agent.configure_optimizers()
    agent.executor = Executor(kernels)
    CycleWarmup(1).attach_agent(agent)
    agent.learn(StepContext(0, 0, None, make_random_replay_buffer(agent.spec), seed=0))
    return agent


@parametrize_family
@pytest.mark.parametrize("make_encoder", [SmallImpala, BatchNormEncoder, FlatEncoder])
def test_bfloat16_passes_the_kernel_verification(make_encoder, family):
    agent = learn_with_kernels(make_encoder, family, KernelSettings(gpu_kernels=True, bfloat16=True))
    acceleration = agent.describe_acceleration()
    assert acceleration["bfloat16"] and acceleration["gradient_error"] > 1e-4, acceleration


@pytest.mark.slow
@parametrize_family
def test_encoder_compiles_for_a_gpu(family):
    agent = learn_with_kernels(SmallImpala, family, KernelSettings(True, gpu_kernels=True, bfloat16=True))
    assert agent.describe_acceleration()["fallback_reasons"] == []


@pytest.mark.slow
def test_encoder_that_cannot_be_compiled_trains_with_the_plain_kernels():
    make_encoder = partial(FunctionEncoder, normalize_on_host)
    agent = learn_with_kernels(make_encoder, "dmc", KernelSettings(compile=True, gpu_kernels=True))
    assert "Using plain float32 kernels" in agent.describe_acceleration()["fallback_reasons"][0]
    assert_identical(
        agent.state_dict(), learn_with_kernels(make_encoder, "dmc", KernelSettings()).state_dict()
    )


def test_dynamics_on_non_square_maps_equal_a_direct_implementation():
    dynamics, actions = ConvDynamics(4, action_count=3).double(), torch.tensor([[0, 2]])
    z = torch.rand(2, 5, 3, 4, dtype=torch.float64)
    planes = torch.eye(3)[actions[0], :, None, None].expand(-1, -1, 5, 3)
    hidden = dynamics.first(nn.functional.pad(torch.cat([z.permute(0, 3, 1, 2), planes], 1), [1] * 4)).relu()
    hidden = dynamics.norm(hidden.flatten(2)).view(hidden.shape)
    outputs = dynamics.second(nn.functional.pad(hidden, [1] * 4)).relu().permute(0, 2, 3, 1)
    expected = torch.stack([(output - output.min()) / (output.max() - output.min()) for output in outputs])
    torch.testing.assert_close(dynamics(z, actions)[0], expected)


@pytest.mark.parametrize(
    ("task", "encoder_options", "needs_trust"),
    [
        ("Catch-v0", ["--model.encoder=examples.encoder.PatchEncoder"], True),
        (
            "toys/Reach-v0",
            ["--model.encoder=modules.networks.ImpalaEncoder", "--model.encoder.init_args.filters=[2, 2, 2]"],
            False,
        ),
    ],
)
def test_policy_has_the_trained_encoder(task, encoder_options, needs_trust, tmp_path):
    sizes = ["--steps=34", "--data.warmup=30", "--model.batch_size=2", "--model.hidden_dim=8"]
    evaluation = ["--evaluation.episodes=1", "--evaluation.every=null", "--logging.wandb=false"]
    method = "--method=rainbow" if needs_trust else "--method=sac"
    options = [f"--task={task}", method, "--checkpoint.keep=true", f"--out={tmp_path}"]
    train.main([*options, *sizes, *evaluation, *encoder_options])
    [path] = tmp_path.rglob("policy.pt")
    if needs_trust:
        with pytest.raises(UserError, match=r"PatchEncoder.*--trust"):
            load_policy(path)
    policy = load_policy(path, trust=needs_trust)
    weights = policy.agent.get_policy_state_dict()
    trained_weights = torch.load(path.with_name("checkpoint.ckpt"), weights_only=False)["state_dict"]
    assert_identical(weights, {name: trained_weights[name] for name in weights})
    assert any(name.startswith("representation.encoder.convs.encoder.") for name in weights)


@pytest.mark.parametrize(
    ("class_path", "cause"),
    [("missing.Encoder", "No module named 'missing'"), ("torch.nn.Conv2d", "subclass of Encoder")],
)
def test_invalid_class_path_has_a_short_error(class_path, cause):
    with pytest.raises(UserError, match=rf"^model\.encoder: .*{cause}\.$"):
        train.main(["--task=Catch-v0", f"--model.encoder={class_path}", "--print_config"])


def test_agent_is_rebuilt_from_its_checkpoint(tmp_path):
    data = ReplayDataModule(ToyTask("reach"), 32, warmup=30)
    agent = PixelSAC(data.spec, 4, crop_size=18, hidden_dim=8, encoder=PatchEncoder(width=3))
    fit_agent(agent, data).save_checkpoint(tmp_path / "agent.ckpt")
    assert_identical(PixelSAC.load_from_checkpoint(tmp_path / "agent.ckpt").state_dict(), agent.state_dict())


@pytest.mark.slow
def test_two_ranks_match_single_process_weights(tmp_path):
    subprocess.run([sys.executable, "-m", "tests.helpers.encoders", tmp_path], check=True)
    for case in SHARED_CASES:
        first_weights, second_weights = (torch.load(tmp_path / f"{case}{rank}.pt") for rank in (0, 1))
        assert_identical(first_weights, second_weights)
        assert first_weights["updates"] > 10
        torch.testing.assert_close(first_weights, train_shared_case(case, seed=0), rtol=1e-9, atol=1e-9)


@pytest.mark.slow
def test_impala_encoder_learns_to_catch_the_ball():
    # The best possible mean return is 1, and random actions earn −0.6.
    data, evaluation = ReplayDataModule(ToyTask("catch"), 2400, warmup=200), Evaluation(200, every=None)
    settings = {"learning_rate": 2e-3, "sigma": 0.5, "max_return": 1.0, "atoms": 11, "updates_per_step": 1}
    make_encoder = partial(ImpalaEncoder, (8, 16), 1)
    fit_agent(
        make_encoder_agent(make_encoder, data.spec, batch_size=32, horizon=0, **settings), data, evaluation
    )
    assert evaluation.score > 0.9
