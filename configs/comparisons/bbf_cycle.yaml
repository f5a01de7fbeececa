# Does the cycle loss still help on BBF? `bbf_cycle` is `bbf` plus that loss.
#
# Seeds per game that detect a gain in the IQM of the human-normalized score, which is 0.94 for BBF:
#   gain   0.3  0.2  0.15  0.1  0.037
#   seeds  3    7    12    26   188
# The last gain is PlayVirtual's over SPR. With 3 seeds, 95% of the IQMs of BBF's released runs are between 0.83 and
# 1.12, so one seed has σ = 0.128. Seeds = 2·(2.80·σ / gain)², for 80% power in a two-sided test at 5%. This assumes
# normal errors and the same σ with the cycle. The report's test ranks the runs within each game, and so needs
# fewer seeds for a gain that is consistent across games.
methods: [bbf, bbf_cycle]
tasks: [atari]
seeds: [1, 2, 3, 4, 5, 6, 7]
steps: 100_000
paper_scale: true
