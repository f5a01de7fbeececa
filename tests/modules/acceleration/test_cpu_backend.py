"""oneDNN matmul keeps float32 precision, is enabled only on suitable CPUs, and restores PyTorch's flag."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from datamodules import ReplayDataModule
from modules.acceleration import cpu_backend
from modules.acceleration.cpu_backend import is_onednn_matmul_enabled, use_onednn_matmul
from tests.helpers.toys import ToyTask, fit_agent, make_small_state_agent

ZEN_CAPABILITIES = {"cpu_name": "AMD EPYC", "avx512_bf16": True, "amx_bf16": False}


@pytest.mark.parametrize(
    "shape", [(1, 1, 256, 256), (2, 256, 256, 256), (7, 256, 14, 200), (5, 999, 200, 24), (9, 9, 7, 4096)]
)
def test_onednn_matmul_keeps_the_precision_of_float32(shape):
    member_count, row_count, in_features, out_features = shape
    rng = torch.Generator().manual_seed(0)
    x = torch.randn(member_count, row_count, in_features, generator=rng)
    weight = torch.randn(member_count, in_features, out_features, generator=rng)
    with use_onednn_matmul(x.device):
        products = torch.bmm(x, weight), torch.stack([*map(torch.mm, x, weight)])
    for product in products:  # rounding the inputs to bfloat16 would cause errors of 0.01 or more
        torch.testing.assert_close(product.double(), x.double() @ weight.double(), rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("capabilities", "device"),
    [
        (ZEN_CAPABILITIES, "cuda"),
        (ZEN_CAPABILITIES | {"avx512_bf16": False}, "cpu"),
        (ZEN_CAPABILITIES | {"amx_bf16": True}, "cpu"),
        (ZEN_CAPABILITIES | {"cpu_name": "Intel Xeon"}, "cpu"),
        ({"cpu_name": "Neoverse V2", "bf16": True}, "cpu"),
    ],
)
def test_matmul_precision_is_unchanged_on_other_cpus(monkeypatch, capabilities, device):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    with use_onednn_matmul(torch.device(device)):
        assert torch.get_float32_matmul_precision() == "highest"


def test_learning_uses_onednn_matmul_and_restores_the_precision(monkeypatch):
    monkeypatch.setattr(cpu_backend, "is_onednn_matmul_exact", lambda: True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: ZEN_CAPABILITIES)
    data, precisions = ReplayDataModule(ToyTask("steer"), 32, warmup=30), set()
    agent = make_small_state_agent("bmpo", data.spec)
    agent.critic.register_forward_hook(lambda *_: precisions.add(torch.backends.mkldnn.matmul.fp32_precision))
    fit_agent(agent, data)
    assert precisions == {"bf16"}
    assert torch.get_float32_matmul_precision() == "highest"


def test_onednn_matmul_stays_disabled_if_it_rounds_to_bfloat16(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: ZEN_CAPABILITIES)
    monkeypatch.setattr(torch, "bmm", lambda first, second: first.bfloat16().float() @ second)
    monkeypatch.setattr(cpu_backend, "is_onednn_matmul_exact", cpu_backend.is_onednn_matmul_exact.__wrapped__)
    with use_onednn_matmul(torch.device("cpu")):
        assert torch.get_float32_matmul_precision() == "highest"


def test_onednn_setting_is_thread_local_and_restored_after_an_exception(monkeypatch):
    monkeypatch.setattr(cpu_backend, "is_onednn_matmul_exact", lambda: True)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: ZEN_CAPABILITIES)
    initial_precision = torch.backends.mkldnn.matmul.fp32_precision
    with pytest.raises(ZeroDivisionError), use_onednn_matmul(torch.device("cpu")):
        assert is_onednn_matmul_enabled()
        with ThreadPoolExecutor(1) as thread_pool:
            assert not thread_pool.submit(is_onednn_matmul_enabled).result()
        raise ZeroDivisionError
    assert not is_onednn_matmul_enabled()
    assert torch.backends.mkldnn.matmul.fp32_precision == initial_precision
