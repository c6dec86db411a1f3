# The real run.
name: full
max_steps: null
max_problems: null
rehearsal: false
