# @package _global_
# What every built-in pipeline has: the devices, and the figure that ranks its trials.
device: auto          # auto, cuda or cpu
gpu_dtype: null       # bfloat16, float16 or float32; null is bfloat16, or float16 on a card without it
share_gpus: true      # a stage asks for the GPU memory that it needs; false gives each a whole card

wiring:
  no_reward: ${eq:${task.reward},null}
  # An agent's environment or a judge gives a score, and no verdict of right or wrong. A task file may be older than these.
  is_no_agent: ${all:${eq:${oc.select:task.environment,null},null},${eq:${oc.select:task.tools,null},null}}
  only_scores: ${if:${wiring.is_no_agent},${has:${task.reward},judge},true}
  has_check: ${if:${eq:${task.check},null},${has:${task.reward},exact,numeric,math,json,reasoning_gym},true}
  has_verdict: ${if:${wiring.only_scores},${wiring.has_check},true}
  reply_metric: ${if:${wiring.no_reward},loss,${if:${wiring.has_verdict},accuracy,mean_reward}}
  validation_metric: evaluate.validation_${if:${eq:${training_mode},preference},preference_accuracy,${wiring.reply_metric}}
  ranked_by_loss: ${eq:${sweep.metric},evaluate.validation_loss}

sweep:
  metric: ${if:${stages.evaluate.enabled},${wiring.validation_metric},null}
  goal: ${if:${wiring.ranked_by_loss},min,max}
  choices:
    device: [auto, cuda, cpu]
