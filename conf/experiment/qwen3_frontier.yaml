# @package _global_
# Qwen3-235B-A22B's attention through Frontier's profiler: 478 shapes on one GPU.
# Frontier itself ships only Qwen3-235B-A22B.json; set model= to that if you have no -FP8 file.
engine: frontier
model: Qwen3-235B-A22B-FP8
paths:
  frontier: ???         # its checkout
  env: ???              # the environment that has vLLM and FlashInfer
python: ${paths.env}/bin/python
shape: {max_model_len: 40960}
tp: [4, 8]
page_size: 16
grid:
  max_seq_len: 2176
  decode_batches: [1, 2, 4, 8, 16, 32, 64, 96, 128]
  decode_kv_lengths: [2048, 2064, 2080, 2096, 2112, 2128, 2144, 2160, 2175]
  mixed:
    prefill_batches: [1, 2, 4, 7]
    prefill_lengths: [2048]
    prefill_kv_length: 0
    decode_batches: [1, 2, 4, 8, 16, 32, 64, 96, 124, 127]
    decode_kv_lengths: [2048, 2112, 2175]
args:
  device: h20           # only names the output's folder
env:
  TOKENIZERS_PARALLELISM: false
  TORCH_CUDA_ARCH_LIST: "9.0"
timeout_s: 780
stop:
  signals: [TERM]
  grace_s: 30
