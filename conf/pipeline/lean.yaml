# @package _global_
# Train, evaluate, rank, and keep the best with its card. Its stages have the keys that they have in posttrain.
defaults:
  - posttrain
  - _self_

stages:
  evaluate_sft:   # only where SFT's model is the final one
    enabled: ${if:${wiring.trains_on},false,${all:${stages.evaluate.enabled},${wiring.measures_sft}}}
  baselines: {enabled: false}
  ablations: {enabled: false}
  compare: {enabled: false}
  check_sft: {enabled: false}
  check_dpo: {enabled: false}
  check_rl: {enabled: false}
  merge: {enabled: false}
  benchmark: {enabled: false}
  robustness: {enabled: false}
