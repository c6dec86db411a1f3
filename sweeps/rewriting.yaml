# RL alone teaches Qwen3.5-2B to rewrite padded notes plainly: 400 asynchronous steps on one GPU.
# Three evaluations watch whether what the lenient reward teaches holds up under the strict one.
# To try the config in minutes, offline: python -m orchestrator +sweep=rewriting budget=rehearsal
defaults:
  - /pipeline: posttrain
  - /model: qwen3_5_2b
  - /task: rewriting
  - _self_

sweep:
  metric: evaluate.validation_mean_reward
  goal: max
  without_gpus: {budget: smoke}

sft:
  epochs: 0   # RL starts from the base model
  lora_alpha: 32
rl:
  max_steps: 400
  batch_size: 64
  rollouts_per_example: 8
  learning_rate: 8e-5
  max_tokens: 1024
  max_async_level: 1
  eval:
    interval: 50
    num_examples: 64
    rollouts_per_example: 1
    eval_base_model: true
    sampling:
      temperature: 0.2
      max_tokens: 1024
      chat_template_kwargs: {enable_thinking: false}
    environments:
      lenient: {args: {reward_mode: lenient}}
      strict_prose: {where: {format: prose}, args: {reward_mode: strict}}
      strict_bullets: {where: {format: bullets}, args: {reward_mode: strict}}
  validation:
    interval: 20
    num_examples: 64
    rollouts_per_example: 1
evaluate:
  max_tokens: 1024
publish:
  require: [improved, anti_hacking_passed]
