"""Each private API of PyTorch and Lightning that modules.core overrides or reads still exists."""

import inspect

import pytest
import torch
from lightning import LightningModule
from lightning.pytorch.strategies import DDPStrategy


@pytest.mark.parametrize(
    ("caller", "name"),
    [
        (torch.optim.Adam.step, "_accelerator_graph_capture_health_check"),
        (DDPStrategy.setup, "configure_ddp"),
        (DDPStrategy.configure_ddp, "_register_ddp_hooks"),
    ],
)
def test_overridden_method_is_still_called(caller, name):
    assert f"self.{name}()" in inspect.getsource(caller)


def test_private_attributes_exist():
    assert vars(LightningModule()).keys() >= {"_trainer", "_current_fx_name", "_modules"}
    assert all(callable(getattr(torch, f"_foreach_{name}")) for name in ("norm", "mul_", "lerp_"))
