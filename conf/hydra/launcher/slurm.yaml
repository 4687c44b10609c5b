# hydra/launcher=slurm submits each point as a job. Set the rest as hydra.launcher.partition=NAME.
# A point asks for its `gpus`, else one for each process, unless gpus_per_node or gres is set.
defaults:
  - submitit_slurm

name: mltrace
timeout_min: 60
stderr_to_stdout: true
