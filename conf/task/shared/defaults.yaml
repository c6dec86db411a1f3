# @package _global_
# Every task includes this file. docs/reference/data.md and rewards.md explain each setting.
defaults:
  - router
  - _self_

task:
  name: custom
  train: null            # a file, a glob, a source mapping, or a list of them; with an environment, null takes its problems
  validation: null       # null: carved out of train
  test: null             # null: carved out of train
  splits: null           # further held-out splits, by name
  prompt: null           # a column or a template; null recognises the usual formats
  answer: null
  demonstration: null    # what SFT imitates, if not the answer
  answer_pattern: null   # cuts the answer out of a worked solution
  demonstration_remove: null   # a regular expression for text that SFT must not imitate
  system: null
  tools: null            # tools.py:function, a list of those, or a class with an instance for each episode
  environment: null      # {openenv: URL} or {verifiers: owner/name}
  episodes: null         # their limits, such as {max_turns: 8, timeout: 120}
  # exact, numeric, math, regex, json, judge, my_rewards.py:score, or a rubric; null for chat data
  reward: ${if:${all:${eq:${task.tools},null},${eq:${task.environment},null}},null,environment}
  reward_args: null
  reward_files: null     # what your reward imports or reads, so that it is in the key too
  reward_concurrency: null   # how many calls of an async reward may overlap
  reward_modes: null
  reward_mode: null
  check: null            # what decides accuracy; null compares with the answer
  rehearsal: arithmetic  # the generator that stands in under budget=rehearsal; null keeps the task's own data

task_env:
  reward: ${task.reward}
  reward_args: ${task.reward_args}
  reward_files: ${task.reward_files}
  reward_concurrency: ${task.reward_concurrency}
  reward_modes: ${task.reward_modes}
  reward_mode: ${task.reward_mode}
  check: ${task.check}
  tools: ${task.tools}
  environment: ${task.environment}
  episodes: ${task.episodes}
  router: ${if:${router.enabled},${router_env},null}

wiring:
  rehearsal_caveat: "${if:${eq:${task.environment},null},null,\
    ${if:${budget.rehearsal},'This rehearsal plays the real task.environment with a miniature model.',null}}"
  no_reward: ${eq:${task.reward},null}

# With no reward there is nothing for RL to maximise.
training_mode: ${if:${wiring.no_reward},sft-baseline,full}
