# @package _global_
# All of posttrain, with the stages that decide no rank and no gate left to the best trial alone.
defaults:
  - posttrain
  - _self_

stages:
  check_sft: {scope: best}
  check_dpo: {scope: best}
  check_rl: {scope: best}
  merge: {scope: best}
  benchmark: {scope: best}
  robustness: {scope: best}
