# Look an order up and work out its refund, with two tools. Generated; held-out orders and wordings are new.
defaults:
  - shared/defaults
  - _self_

name: refunds
train: [{generator: refunds, rows: 1024}]
validation: [{generator: refunds, rows: 64}]
test: [{generator: refunds, rows: 128}]
tools: workers.data.generators.refunds:TOOLS
episodes: {max_turns: 4}
reward: exact
rehearsal: refunds
