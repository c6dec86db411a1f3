# @package _global_
# Measures model.id on the task, and trains nothing.
defaults:
  - shared/defaults
  - /budget: full
  - /stage: [check_workers, bootstrap, fetch, corpus, evaluate, vllm]
  - _self_

model:
  id: ???               # a Hub id, a model's or an adapter's folder, a training stage's folder, or a sweep's best/
  revision: null
  architecture: llama   # of the miniature under budget=rehearsal
  memory: 4GB           # of a stage on a CPU
  chat_template_kwargs: null   # null: those that the model was trained with here, if any

wiring:
  evaluated_files: ${files_in:${model.id},[adapter_*,adapter/adapter_*,artifact.json,prompting.json]}
  no_training_rows: ${all:${eq:${task.train},null},${wiring.no_environment}}
  only_test: ${all:${wiring.no_training_rows},${eq:${task.validation},null}}
  test_metric: evaluate.${wiring.reply_metric}
  ranked_by_loss: ${has:[${sweep.metric}],evaluate.validation_loss,evaluate.loss}

sweep:
  metric: ${if:${wiring.only_test},${wiring.test_metric},${wiring.validation_metric}}

stages:
  bootstrap:
    args:
      held_out_only: ${if:${wiring.no_training_rows},true,null}
  fetch:
    args: {id: "${model.id}", as_init: true}
    inputs:
      - ${files_in:${model.id},${wiring.model_files}}
      - ${wiring.evaluated_files}
  evaluate:
    cmd: [python, -m, workers.evaluate_model]
    args: {init: "${model.id}", adapter: null, reuse: null}
    inputs:
      - ${local_paths:${task_env}}
      - ${wiring.evaluated_files}
    preload: ${wiring.libraries}
    resources: {gpus: "${wiring.gpus}", memory: "${wiring.memory}"}
