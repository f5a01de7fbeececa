"""Train BMPO on Pendulum with a plain Lightning Trainer: python -m examples.train_from_python [STEPS]

Its networks are smaller than the paper's, so that it takes a few minutes.
"""

import sys

import lightning

from callbacks import Evaluation, Progress
from datamodules import MuJoCoTask, ReplayDataModule
from modules import BMPO
from modules.world.ensemble import EnsembleSettings

lightning.seed_everything(1)  # the initial weights; the DataModule's seed covers the rest
steps = int(sys.argv[1]) if len(sys.argv) > 1 else 3000
data = ReplayDataModule(MuJoCoTask("pendulum"), steps, seed=1, warmup=200)
agent = BMPO(
    data.spec,
    hidden_dim=64,
    learning_rate=1e-3,
    updates_per_step=10,
    epoch_length=200,
    refit_period=200,
    rollouts=10_000,
    mpc_candidates=100,
    ensemble=EnsembleSettings(hidden_dim=64, learning_rate=3e-3, batch_size=64),
)
evaluation = Evaluation(episodes=10, every=1000)

# One batch is one agent step, and the one epoch is the whole run.
trainer = lightning.Trainer(
    devices=1,
    callbacks=[evaluation, Progress()],
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
trainer.fit(agent, datamodule=data)
print(f"After {agent.updates} updates, the policy scores {evaluation.score:.1f}.")
