# Short questions on sums, words and units, which the router's stand-ins can answer. Held-out ones are worded differently.
defaults:
  - shared/defaults
  - _self_

name: quiz
train: [{generator: quiz, rows: 768}]
validation: [{generator: quiz, rows: 96}]
test: [{generator: quiz, rows: 150}]
reward: numeric
rehearsal: quiz
