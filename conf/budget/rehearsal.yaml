# Miniature random-weight models and generated data, offline.
name: rehearsal
max_steps: 2
max_problems: 8
max_tokens: 16
rehearsal: true
