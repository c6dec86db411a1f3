# Route a customer's message to the right team. Generated; the held-out messages are worded differently.
defaults:
  - shared/defaults
  - _self_

name: support
train: [{generator: support}]
validation: [{generator: support}]
test: [{generator: support}]
reward: exact
rehearsal: support
