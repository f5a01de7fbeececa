"""The private API of Lightning that the callbacks use."""

import signal

import pytest
from lightning.pytorch.callbacks import LambdaCallback

from callbacks import Checkpoints
from datamodules import ReplayDataModule
from tests.helpers.toys import ToyTask, fit_agent, make_small_state_agent


@pytest.mark.parametrize("hook_name", ["on_train_start", "on_train_batch_start"])
def test_signal_connector_override_disables_lightning_handlers(hook_name, tmp_path):
    checkpoints, handlers = Checkpoints(), []

    def record_handler(trainer, *_):
        assert callable(type(trainer._signal_connector).register_signal_handlers)
        handlers.append(signal.getsignal(signal.SIGTERM))

    datamodule = ReplayDataModule(ToyTask("steer"), 10, warmup=99)
    agent = make_small_state_agent("sac", datamodule.spec)
    callbacks = [LambdaCallback(**{hook_name: record_handler}), checkpoints]
    fit_agent(agent, datamodule, *callbacks, default_root_dir=tmp_path, enable_checkpointing=True)
    assert set(handlers) == {checkpoints.record_signal}
