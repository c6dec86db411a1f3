# Generated puzzles with their own verifiers. Needs the extra of the same name.
defaults:
  - shared/defaults
  - _self_

name: reasoning_gym
train:
  - {reasoning_gym: chain_sum}
  - {reasoning_gym: leg_counting}
  - {reasoning_gym: spell_backward}
system: Reply with the answer only.
reward: reasoning_gym
