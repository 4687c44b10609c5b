defaults:
  - attention_schema
  - common
  - _self_
  - profiler: none
  - experiment: null
  - arm: null

# experiment=qwen3_frontier is a recipe. ${gpu_or_cpu:A,B} is A on a GPU, and B without one.
engine: builtin         # or frontier, whose checkout is paths.frontier
backend: null           # flashinfer, flashinfer_fa2, flash, cudnn, efficient or math;
                        # by default flashinfer where it can run, else flash
model: Qwen3-235B-A22B  # a preset, or a Hugging Face config.json or its folder
shape:                  # of the whole model; null keeps the model's own value
  q_heads: null
  kv_heads: null
  head_dim: null
  hidden_size: null
  max_model_len: null
dtype: null             # bfloat16, float16 or float32; by default bfloat16, and float32 on a CPU
page_size: 16
tp: [4, 8]              # tensor-parallel sizes; one shard of each is timed
grid:
  max_seq_len: null     # longer sequences are skipped; by default the longest of the lists below
  prefill_lengths: null # by default Frontier's: by 32 to 1,024, by 64 to 4,096, then by 256
  decode_batches: ${gpu_or_cpu:[1,2,4,8,16,32,64,96,128],[1,4,16]}
  decode_kv_lengths: ${gpu_or_cpu:[2048,2064,2080,2096,2112,2128,2144,2160,2175],[128,159]}
  mixed:                # prefills and decodes in one batch; [] in any list leaves them out
    prefill_batches: ${gpu_or_cpu:[1,2,4,7],[1,2]}
    prefill_lengths: ${gpu_or_cpu:[2048],[128]}
    prefill_kv_length: 0
    decode_batches: ${gpu_or_cpu:[1,2,4,8,16,32,64,96,124,127],[1,4]}
    decode_kv_lengths: ${gpu_or_cpu:[2048,2112,2175],[128]}
    max_batch: 128      # larger batches are skipped
timing:                 # of the built-in engine
  cache: ${gpu_or_cpu:cold,warm}        # cold overwrites the L2 cache before each call
  repeats: ${gpu_or_cpu:100,10}
  cross_check: 10       # shapes that are also timed by triton.testing.do_bench
