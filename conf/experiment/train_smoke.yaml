# @package _global_
# A smoke test on bucketed data, with the script's own profile and flash attention.
defaults:
  - /base/qwen3_asr@_global_
  - _self_

name: smoke
steps: 200
paths:
  buckets: ???
args:
  bucket_dir: ${paths.buckets}
  bucket_config: ${paths.buckets}/bucket_config.json
  max_open_tars: 64
  use_indexed_tar: 1
  worker_decode: 1
  attn_implementation: flash_attention_2
  max_batch_seq_len: 500
  profiling: 1
