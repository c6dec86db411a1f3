# One Slurm job for the whole sweep. What is null is left to the cluster. docs/reference/slurm.md explains these.
address: slurm
slurm:
  partition: null
  account: null
  time: null
  nodes: null
  gpus_per_node: null
  cpus_per_node: null
  memory: null
  lead: null
  options: {}
