# Table 1 of the PlayVirtual talk, plus BBF at both replay ratios. The report adds the published columns.
# SimPLe has its own protocol, and the others share one.
methods: [simple, der, otr, curl, drq, drq_eps, spr, playvirtual, bbf, bbf_rr8]
tasks: [atari]
seeds: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]
steps: 100_000
paper_scale: true
