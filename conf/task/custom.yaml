# Your own data: task=custom task.train=train.csv task.prompt=text task.answer=category task.reward=exact
defaults:
  - shared/defaults
  - _self_

name: custom
rehearsal: null   # a rehearsal on your own files finds a wrong column or a broken reward
