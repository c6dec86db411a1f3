# The real run.
name: full
max_steps: null
max_problems: null
max_tokens: null
rehearsal: false
