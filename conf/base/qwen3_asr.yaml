# @package _global_
# What the train_smoke and train_series recipes share: Qwen3-ASR fine-tuning on eight GPUs.
paths:
  project: ???          # holds finetuning/
  code: ???             # the Qwen3-ASR checkout, put on PYTHONPATH
  model: ???
  output: ???
cwd: ${paths.project}
script: finetuning/qwen3_asr_sft_phase2.py
nproc: 8
bs: 16
lr: 2e-5
log_steps: 10
env:
  PYTORCH_CUDA_ALLOC_CONF: expandable_segments:True
  TORCH_NCCL_ASYNC_ERROR_HANDLING: 3
  OMP_NUM_THREADS: 1
  MKL_NUM_THREADS: 1
  OPENBLAS_NUM_THREADS: 1
  NUMEXPR_NUM_THREADS: 1
  NCCL_LAUNCH_MODE: PARALLEL
  TORCHINDUCTOR_CACHE_DIR: /tmp/torch_inductor_cache
  PYTHONPATH: ${paths.code}:${oc.env:PYTHONPATH,''}
args:
  model_path: ${paths.model}
  output_dir: ${paths.output}
  grad_acc: 1
  save_steps: 999999
  eval_steps: 999999
  num_workers: 8
  prefetch_factor: 4
  pin_memory: 1
  persistent_workers: 1
  gradient_checkpointing: 0
  ddp_static_graph: 1
  language_tag_mode: auto
  seed: 42
