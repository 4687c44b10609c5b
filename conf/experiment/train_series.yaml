# @package _global_
# Five arms, from conf/arm/: batch size against torch.compile, and a probe of the memory limit.
defaults:
  - /base/qwen3_asr@_global_
  - _self_

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      arm: E1_bs16_nocompile,E2_bs32_nocompile,E3_bs16_compile_ro,E4_bs32_compile_ro,E5_bs64_nocompile

steps: 100
paths:
  train_file: ???
args:
  train_file: ${paths.train_file}
  max_open_tars: 32
  max_duration_s: 30.0
