# Ranks any models on a task, and trains nothing:
#   python -m orchestrator +sweep=evaluate 'models=[outputs/sweeps/mine/best,Qwen/Qwen2.5-0.5B-Instruct]' task=gsm8k
# For rows of your own: task=custom task.test=test.csv task.prompt=text task.answer=category task.reward=exact
defaults:
  - /pipeline: evaluate
  - /task: support
  - _self_

# Hub ids, folders of models or adapters, training stages' folders, or sweeps' best/.
models: [HuggingFaceTB/SmolLM2-135M-Instruct, HuggingFaceTB/SmolLM2-360M-Instruct]

sweep:
  params:
    model.id: ${models}

evaluate:
  samples: 0   # greedy replies only
