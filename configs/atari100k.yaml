# Atari-100k, as in Table 1 of the PlayVirtual paper.
methods: [playvirtual]
tasks: [atari]  # the 26 games of families/atari.yaml
seeds: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15]
steps: 100_000
paper_scale: true
