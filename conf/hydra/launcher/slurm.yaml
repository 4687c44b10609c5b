# hydra/launcher=slurm submits each point as a job. Set the rest as hydra.launcher.partition=NAME.
# A point asks for `gpus` GPUs, or one for each process. Setting gpus_per_node or gres overrides that.
defaults:
  - submitit_slurm

name: mltrace
timeout_min: 60
stderr_to_stdout: true
