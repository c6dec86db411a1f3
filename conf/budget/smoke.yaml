# Real weights, a few steps.
name: smoke
max_steps: 2
max_problems: 8
max_tokens: 32
rehearsal: false
