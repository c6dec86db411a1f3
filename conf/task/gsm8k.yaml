# Grade-school word problems, by OpenAI. From local copies: task.train=train.jsonl task.test=test.jsonl
defaults:
  - shared/defaults
  - _self_

name: gsm8k
train: [{hub: openai/gsm8k, config: main}]
test: [{hub: openai/gsm8k, config: main}]
prompt: question
answer: answer
answer_pattern: '####\s*(.+)$'
demonstration_remove: '<<[^<>]*>>'   # notes for a calculator, such as <<48/2=24>>
system: "Solve the problem step by step. End with a line of the form: #### NUMBER"
reward: numeric
