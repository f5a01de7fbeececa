"""The Lightning strategy with which several devices share one run."""

import os
import signal
import threading
import time
from datetime import timedelta
from typing import Any

from lightning.pytorch.strategies import DDPStrategy

from datamodules import ranks


class SharedRun(DDPStrategy):
    """DDP without the module wrapper, which does not support several optimizers on one encoder.

    Rank 0 acts, and all ranks store its transitions. Each rank takes its shard of the same minibatch,
    and gradients are averaged before every optimizer step. N ranks therefore make the same updates as one.
    """

    def __init__(self, **settings: Any) -> None:
        # The other ranks wait in a collective while rank 0 evaluates or fits a dynamics model.
        settings.setdefault("timeout", timedelta(days=1))
        super().__init__(**settings)

    def configure_ddp(self) -> None:
        assert self.lightning_module is not None
        ranks.broadcast_tensors([*self.lightning_module.parameters(), *self.lightning_module.buffers()])
        if self.local_rank > 0:
            threading.Thread(target=_exit_with_parent, args=[os.getppid()], daemon=True).start()

    def _register_ddp_hooks(self) -> None:
        """Register no communication hook, since there is no wrapper."""


def _exit_with_parent(parent_pid: int) -> None:
    """Kill this rank when process ``parent_pid`` exits. Otherwise NCCL would wait for its timeout."""
    while os.getppid() == parent_pid:
        time.sleep(1)
    os.kill(os.getpid(), signal.SIGKILL)
