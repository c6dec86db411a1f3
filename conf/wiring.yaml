# How the built-in stages are connected. No sweep reads this file: `make generate` writes conf/stage/*.yaml from it and
# from each command's Settings class.

# Named expressions, read as ${wiring.NAME}.
names:
  # The model that is evaluated, merged and published, and the trained model that it started from.
  # The sweep's stages read the first, so it cannot ask for training_mode. A saved launch's pipeline may lack DPO.
  final_model: "${first_out:${if:${oc.select:stages.dpo_reference.version,0},dpo,rl},rl,sft}"
  earlier_model: "${if:${wiring.trains_on},${out:sft},null}"
  sft_evaluation: "${if:${wiring.trains_on},${first_out:evaluate_sft},${out:evaluate}}"
  dpo_evaluation: "${if:${wiring.has_dpo},${out:evaluate},null}"
  rl_evaluation: "${if:${stages.rl.enabled},${out:evaluate},null}"
  preference_training: ${eq:${training_mode},preference}
  has_dpo: ${all:${wiring.preference_training},${oc.select:stages.dpo.enabled,false}}   # a pipeline may not list it
  trains_on: ${if:${wiring.has_dpo},true,${stages.rl.enabled}}   # after SFT

  on_gpu: ${eq:${device},cuda}
  gpus: ${if:${wiring.on_gpu},1,0}
  gpu_memory: ${if:${oc.select:share_gpus,false},auto,null}   # a saved launch's pipeline file may be older than this
  cpu_memory: ${if:${budget.rehearsal},1GB,${model.memory}}
  memory: ${if:${wiring.on_gpu},null,${wiring.cpu_memory}}
  miniature: ${if:${budget.rehearsal},${model.architecture},null}
  early_checks: ${if:${router.enabled},[check_workers],[]}   # a missing key shows before any download
  calls_models: "${if:${router.enabled},true,${has:[${task.reward},${oc.select:task.check,null},\
    ${oc.select:rl.environments,null},${oc.select:rl.eval.environments,null}],judge}}"
  has_engine: ${oc.select:services.vllm.enabled,false}   # a pipeline file may not list it
  engine: ${if:${wiring.has_engine},${service:vllm},null}

  # One list, so that all stages are forked from one process. Qwen3.5's code must wait for its kernels to be chosen.
  libraries:
    - torch
    - transformers
    - peft
    - pydantic.main
    - pydantic.fields
    - transformers.models.llama.modeling_llama
    - transformers.models.qwen2.modeling_qwen2
    - transformers.models.qwen3.modeling_qwen3
  miniature_libraries: ${if:${budget.rehearsal},${wiring.libraries},[]}

  # With rl.init or dpo.init, the sft stage only hands that model on. A saved launch's files may be older than these settings.
  rl_init: ${if:${oc.select:stages.rl.enabled,false},${oc.select:rl.init,null},null}
  later_init: ${if:${eq:${training_mode},preference},${oc.select:dpo.init,null},${wiring.rl_init}}
  trains_sft: ${eq:${wiring.later_init},null}
  init: ${if:${wiring.trains_sft},${oc.select:sft.init,null},${wiring.later_init}}
  no_init: ${eq:${wiring.init},null}
  # An adapter in a folder must suit the trial's model. Any other init decides what the base model is.
  init_adapter: ${files_in:${wiring.init},[adapter_config.json,adapter/adapter_config.json]}
  keeps_model: ${if:${wiring.no_init},true,${if:${wiring.init_adapter},true,false}}
  adapter_files: [adapter_config.json, adapter_model.*, adapter/adapter_config.json, adapter/adapter_model.*, artifact.json,
    adapter_quantization.json, adapter/adapter_quantization.json]
  model_files: ["*.safetensors", "*.bin", "*config.json", "*token*", "*.index.json", vocab.json, merges.txt, "*.jinja",
    "*.model", model, artifact.json]

  # SFT is told how to tune, and later stages learn it from its result. LoRA passes no flag.
  tuning: ${oc.select:model.tuning,lora}
  tunes_all: ${eq:${wiring.tuning},full}

  # So that settings of an SFT that is not trained rerun nothing.
  used_of_sft: ${if:${wiring.trains_sft},null,${if:${wiring.tunes_all},[model/*],[adapter/*]}}

  full_training: ${eq:${training_mode},full}
  no_teacher: ${eq:${rl.teacher},null}
  has_teacher: ${if:${wiring.no_teacher},false,true}
  skips_sft: ${if:${wiring.trains_sft},${eq:${sft.epochs},0},true}
  asks_for_own_demonstrations: ${eq:${sft.demonstrations},own}
  own_demonstrations: ${if:${wiring.skips_sft},false,${wiring.asks_for_own_demonstrations}}
  # Named outright, so that switching that stage off is an error and not a quiet return to the given rows.
  demonstrations: "${if:${wiring.own_demonstrations},${out:own_demonstrations},${first_out:demonstrate,corpus}}"
  planned:
    model: ${model.id}
    revision: ${model.revision}
    rehearsal: ${budget.rehearsal}
    own_demonstrations: ${wiring.asks_for_own_demonstrations}
    next_stage: ${if:${wiring.has_dpo},dpo,rl}
  # A saved launch's task file may be older than this setting.
  no_environment: ${eq:${oc.select:task.environment,null},null}
  no_openenv: ${eq:${oc.select:task.environment.openenv,null},null}
  no_verifiers: ${eq:${oc.select:task.environment.verifiers,null},null}
  verifiers: ${if:${wiring.no_verifiers},null,${oc.select:task.environment,null}}
  # With only an environment's problems, SFT's model is the base model, which `baselines` measures.
  sft_has_nothing: ${all:${eq:${task.train},null},${wiring.no_init},${eq:${wiring.own_demonstrations},false}}
  measures_sft: ${if:${wiring.no_environment},true,${eq:${wiring.sft_has_nothing},false}}
  smoke: ${eq:${budget.name},smoke}
  real_data: ${eq:${stages.bootstrap.args.rehearsal},null}
  evaluates_anew: ${eq:${stages.evaluate.args.reuse},null}

# A stage gets each of these arguments that its Settings class has. STAGE is its name.
args:
  model: "${out:fetch}"
  corpus: "${out:corpus}"
  adapter: ${wiring.final_model}
  base: "${first_out:baselines}"
  sft: ${wiring.sft_evaluation}
  sft_is_init: ${if:${wiring.trains_sft},null,true}
  dpo: ${wiring.dpo_evaluation}
  rl: ${wiring.rl_evaluation}
  trials: "${trials:}"
  env: ${task_env}
  api: ${if:${wiring.calls_models},${router.api},null}
  chat_template_kwargs: ${model.chat_template_kwargs}
  step_cap: ${budget.max_steps}
  problem_cap: ${budget.max_problems}
  token_cap: ${budget.max_tokens}
  device: ${device}
  gpu_dtype: ${oc.select:gpu_dtype,null}   # a saved launch's pipeline file may be older than this setting
  gpus: ${stages.STAGE.resources.gpus}
  nodes: ${oc.select:stages.STAGE.resources.nodes,null}
  output_dir: "${out:}"
  # Whether a stage that names the engine uses it is for its check to say.
  vllm_service: "${if:${if:${wiring.on_gpu},true,${eq:${oc.select:stages.STAGE.settings.sampler,auto},vllm}},\
    ${wiring.engine},null}"

# What else a stage gets with one of those arguments.
with_arg:
  env:
    inputs: ["${local_paths:${task_env}}"]
  device:
    resources: {gpus: "${wiring.gpus}", gpu_memory: "${wiring.gpu_memory}", memory: "${wiring.memory}"}
  model:
    preload: ${wiring.libraries}

# Each stage's own fields, as in a sweep file. The rest of its Settings class becomes the config section of its name.
# Beside a stage's fields, there may be:
#   command   its module in workers/, if that is not its name
#   follows   a section whose values its own section takes, but for the settings listed in `own`
#   section   settings that the class lacks, or that another setting decides: NAME: {default, help}
#   file      the file of conf/stage/ that it shares with another stage
#   config    more for its file
stages:
  check_workers:
    enabled: ${router.enabled}
    version: 1
    args:
      router: {stand_ins: "${router_env.stand_ins}", workers: "${router_env.workers}"}
      api: ${router.api}

  bootstrap:
    version: 3
    needs: ${wiring.early_checks}
    args:
      train: ${task.train}
      validation: ${task.validation}
      test: ${task.test}
      splits: ${task.splits}
      prompt: ${task.prompt}
      answer: ${task.answer}
      demonstration: ${task.demonstration}
      answer_pattern: ${task.answer_pattern}
      # A saved launch's task file may be older than this setting.
      demonstration_remove: ${if:${wiring.real_data},${oc.select:task.demonstration_remove,null},null}
      # No generator's rows could be played in an environment.
      rehearsal: ${if:${all:${budget.rehearsal},${wiring.no_environment}},${task.rehearsal},null}
      openenv: ${if:${wiring.no_openenv},null,true}   # without its URL: seeds need no server
      verifiers: ${wiring.verifiers}
      held_out_only: null   # for pipeline=evaluate to set
    inputs:
      - ${local_paths:${task.train}}
      - ${local_paths:${task.validation}}
      - ${local_paths:${task.test}}
      - ${local_paths:${task.splits}}
      - ${local_paths:${wiring.verifiers}}

  fetch:
    version: 1
    needs: ${wiring.early_checks}
    args:
      id: ${if:${wiring.keeps_model},${model.id},${wiring.init}}
      revision: ${if:${budget.rehearsal},null,${if:${wiring.keeps_model},${model.revision},null}}
      miniature: ${wiring.miniature}
      as_init: ${if:${wiring.keeps_model},null,true}
    inputs: ["${if:${wiring.keeps_model},${local_paths:${model.id}},${files_in:${wiring.init},${wiring.model_files}}}"]
    preload: ${wiring.miniature_libraries}

  corpus:
    version: 2
    args:
      data: "${out:bootstrap}"
      system: ${task.system}
      preferences: ${if:${wiring.preference_training},true,null}
      tools: ${oc.select:task.tools,null}   # a saved launch's task file may be older than this setting
    inputs: ["${local_paths:${oc.select:task.tools,null}}"]
    preload: ${if:${eq:${oc.select:task.tools,null},null},[],${wiring.libraries}}   # Transformers makes the schemas

  # The stages that train name what they use of the corpus, so that new test data does not run them again.
  demonstrate:
    enabled: ${all:${router.enabled},${wiring.trains_sft}}
    version: 1
    uses: {corpus: [sft.jsonl, rl.jsonl]}
    args:
      router:   # without the rewards, so that a sweep over them shares one SFT
        stand_ins: ${router_env.stand_ins}
        workers: ${router_env.workers}
        max_steps_per_traj: ${router_env.max_steps_per_traj}
        reply_characters: ${router_env.reply_characters}
      api: ${router.api}

  # No setting of SFT or RL is in its key, so trials that differ in those share it.
  own_demonstrations:
    enabled: ${wiring.own_demonstrations}
    version: 2
    uses: {corpus: [sft.jsonl, rl.jsonl, training.json]}
    follows: evaluate
    own: [samples, temperature, max_tokens, max_length, seed]
    section:
      problems: {default: "${corpus.sft_rows}"}
    args:
      dry_run: ${if:${budget.rehearsal},true,${wiring.smoke}}

  sft:
    version: 2
    uses: {corpus: [sft.jsonl]}   # and the validation split, if it is seen to read it
    grows: [max_steps, epochs]
    disposable: ["checkpoints/*"]
    config:
      defaults: [own_demonstrations, _self_]   # a saved launch's pipeline file may not list that stage
      sweep: {choices: {sft.demonstrations: [given, own], model.tuning: [lora, qlora, full]}}
      model: {tuning: lora}
    section:
      learning_rate: {default: "${if:${wiring.tunes_all},0.00002,0.0002}"}
      demonstrations:
        default: given
        help: "What is imitated: given, the task's own, or own, the starting model's replies that the reward calls right."
    args:
      corpus: ${wiring.demonstrations}
      demonstrations: null   # it chooses that folder, and is no flag
      held_out: "${if:${eq:${sft.validation.interval},null},null,${out:corpus}}"
      hand_on: ${wiring.later_init}
      optional: ${if:${wiring.no_environment},null,true}
      tuning: ${if:${eq:${wiring.tuning},lora},null,${wiring.tuning}}
      planned: ${if:${wiring.no_init},null,${wiring.planned}}
    inputs:
      - ${files_in:${wiring.init},${wiring.adapter_files}}
      - ${files_in:${if:${sft.init_optimizer},${sft.init},null},[checkpoints/step-*.pt]}
    grace: 60s

  # Neither beta nor any setting of the optimizer is in its key, so trials that differ in those share it.
  dpo_reference:
    enabled: ${wiring.has_dpo}
    version: 1
    uses: {corpus: [rl.jsonl, validation.jsonl], sft: "${wiring.used_of_sft}"}
    follows: dpo
    args: {adapter: "${out:sft}", loss: "${dpo.loss}", max_length: "${dpo.max_length}"}

  dpo:
    enabled: ${wiring.preference_training}
    version: 1
    uses: {corpus: [rl.jsonl, validation.jsonl], sft: "${wiring.used_of_sft}"}
    grows: [max_steps, epochs]
    disposable: ["checkpoints/*"]
    section:
      learning_rate: {default: "${if:${wiring.tunes_all},0.000001,0.00001}"}
    args: {adapter: "${out:sft}", reference: "${out:dpo_reference}"}
    inputs:
      - ${files_in:${dpo.init},${wiring.adapter_files}}
      - ${files_in:${if:${dpo.init_optimizer},${dpo.init},null},[checkpoints/step-*.pt]}
    grace: 60s

  fetch_teacher:
    command: fetch
    file: rl
    enabled: ${all:${wiring.full_training},${wiring.has_teacher}}
    version: 1
    args: {id: "${rl.teacher}", revision: null, miniature: "${wiring.miniature}", as_init: null}
    inputs: ["${local_paths:${rl.teacher}}"]
    preload: ${wiring.miniature_libraries}

  rl:
    enabled: ${wiring.full_training}
    version: 3
    uses:
      corpus: [rl.jsonl]   # and the other splits that it is seen to read
      sft: ${wiring.used_of_sft}
    grows: [epochs, max_steps, max_cost_usd]
    disposable: ["checkpoints/*"]
    section:
      learning_rate: {default: "${if:${wiring.tunes_all},0.000002,0.00002}"}
      teacher: {default: null, help: "A model to distil from, with the policy's vocabulary: a Hub id or a local folder."}
    args:
      adapter: "${out:sft}"
      teacher: "${first_out:fetch_teacher}"
      demonstrations: ${if:${eq:${oc.select:rl.imitation_weight,null},null},null,${wiring.demonstrations}}
    inputs:
      - ${local_paths:${rl.environments}}
      - ${local_paths:${rl.eval.environments}}
      - ${local_paths:${oc.select:rl.loss,null}}
      - ${local_paths:${oc.select:rl.advantage,null}}
      - ${local_paths:${oc.select:rl.filter,null}}
      - ${files_in:${rl.init},${wiring.adapter_files}}
      - ${files_in:${if:${rl.init_optimizer},${rl.init},null},[checkpoints/step-*.pt]}
    grace: 60s

  merge:
    version: 2
    uses: {corpus: [validation.jsonl]}
    args: {earlier_adapter: "${wiring.earlier_model}"}
    resources:   # always on a CPU
      memory: ${if:${budget.rehearsal},1GB,${oc.select:model.merge_memory,${model.memory}}}

  check_sft:
    command: check
    enabled: ${wiring.measures_sft}
    version: 3
    follows: evaluate
    args: {adapter: "${out:sft}"}

  check_dpo:
    command: check
    enabled: ${wiring.has_dpo}
    version: 3
    follows: evaluate
    args: {adapter: "${out:dpo}"}

  check_rl:
    command: check
    enabled: ${stages.rl.enabled}
    version: 3
    follows: evaluate
    args: {adapter: "${out:rl}"}

  baselines:
    version: 3
    follows: evaluate   # so that the two can be compared

  # A stage of its own, so that all trials with one SFT model share it, with RL or without.
  evaluate_sft:
    command: evaluate
    enabled: ${all:${stages.evaluate.enabled},${wiring.measures_sft}}
    version: 3
    settings: ${evaluate}
    section:
      micro_batch_tokens: {default: "${evaluate.micro_batch_tokens}"}
      sample_batch_size: {default: "${evaluate.sample_batch_size}"}
    args:
      adapter: "${out:sft}"
      micro_batch_tokens: ${evaluate_sft.micro_batch_tokens}
      sample_batch_size: ${evaluate_sft.sample_batch_size}

  evaluate:
    version: 3
    section:
      preferences: {default: "${if:${wiring.preference_training},true,null}"}
    args:
      # Without RL or DPO the final model is SFT's, which is measured already. The stage then loads no model.
      reuse: "${if:${wiring.trains_on},null,${first_out:evaluate_sft}}"
    preload: ${if:${wiring.evaluates_anew},${wiring.libraries},[]}
    resources:
      gpus: ${if:${wiring.evaluates_anew},${stages.evaluate_sft.resources.gpus},0}
      memory: ${if:${wiring.evaluates_anew},${stages.evaluate_sft.resources.memory},null}

  ablations:
    enabled: ${stages.evaluate.enabled}
    version: 1

  compare:
    enabled: ${stages.evaluate.enabled}
    version: 3
    args: {training: "${if:${wiring.has_dpo},${out:dpo},${first_out:rl}}"}

  benchmark:
    version: 3
    follows: evaluate
    unkeyed: []   # the device and the batch sizes decide a timing
    resources: {gpu_memory: null}   # and so would a neighbour on the card

  robustness:
    enabled: ${all:${stages.evaluate.enabled},${wiring.no_environment}}   # an environment writes its own prompts
    version: 2
    follows: evaluate
    own: [seed]
    args:
      evaluation: "${out:evaluate}"
      max_tokens: ${evaluate.max_tokens}
      max_length: ${evaluate.max_length}

  report:
    scope: sweep
    version: 4
    preload: ${wiring.libraries}   # the card's `vllm serve` line reads the tokenizer

  publish:
    scope: sweep
    version: 3
    section:
      upload: {default: "${if:${budget.rehearsal},false,true}"}
    args:
      merged: "${first_out:merge}"
      card: "${first_out:report}"
      manifest: "${sweep_dir:}/status.json"
      target: "${sweep_dir:}/best"
      repo_id: ${artifact_repo_id}
    outputs: ["${sweep_dir:}/best"]

# Written as stages are.
services:
  vllm:
    command: serve
    version: 1
    optional: true
    ready: /health
    preload: null
    # Sized for all the stages that sample, and for the usual ranks, so that a base model's trials get the same one.
    args:
      host: "${host:}"
      port: "${port:}"
      lora_rank: ${max:64,${oc.select:sft.lora_rank,null}}
      max_length: "${max:${oc.select:rl.max_length,null},${oc.select:evaluate.max_length,null},\
        ${oc.select:baselines.max_length,null},${oc.select:own_demonstrations.max_length,null}}"
    resources: {cpus: 0}

# Sections that belong to no one stage, by the file of conf/ that holds their defaults.
sections:
  task/shared/router_defaults:
    router:
      class: workers.envs.router.settings:RouterSettings
      keyed: true
      section:
        stand_ins: {default: "${budget.rehearsal}"}
    router.api: {class: "workers.envs.router.settings:ApiOptions", keyed: false}
