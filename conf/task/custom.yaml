# Your own data: task=custom task.train=train.csv task.prompt=text task.answer=category task.reward=exact
defaults:
  - shared/defaults
  - _self_

name: custom
