# BBF at the paper's replay ratio of 8. The reset period keeps the 40,000 updates between resets.
extends: bbf
model:
  updates_per_step: 8
  resets: {period: 5000, last_step: 90_000}
