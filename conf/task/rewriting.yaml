# Rewrite a padded note plainly. Generated, and scored by rules with a continuous rubric.
defaults:
  - shared/defaults
  - _self_

name: rewriting
train: [{generator: rewriting}]
validation: [{generator: rewriting}]
test: [{generator: rewriting}]
reward:
  faithfulness: {use: faithfulness, weight: 0.5}
  clarity: {use: clarity, weight: 0.25}
  format: {use: format, weight: 0.1}
  length: {use: length, weight: 0.15}
  invented_detail: {use: invented_detail, weight: -0.5}
  repetition: {use: repetition, weight: -0.5}
  wrapper_phrase: {use: wrapper_phrase, weight: -0.25}
  option_menu: {use: option_menu, weight: -0.25}
  placeholder: {use: placeholder, weight: -0.25}
reward_modes:
  strict: {}
  lenient: {invented_detail: 0, repetition: 0, wrapper_phrase: 0, option_menu: 0, placeholder: 0}
reward_mode: lenient
check: rewrite_check
rehearsal: rewriting
