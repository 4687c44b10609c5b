defaults:
  - run_schema
  - common
  - _self_
  - profiler: none
  - experiment: null
  - arm: null

# experiment=NAME picks a recipe: profile_command, or your own.
command: []             # for recipes; the words after `--` are added to it
samples_per_step: null  # over all processes, with accumulation; a number or a product, as in 8*4
tokens_per_step: null   # the same for tokens; by default both are counted at the model's input
step_on: auto           # what ends a step: optimizer, backward, batch, forward, or a function's name
until: null             # stop with the outcome ok: once the pace is `steady`, or after N steps
speedups: []            # apply any of tf32, bf16, fused_optimizer, cudnn_benchmark, channels_last,
                        # compile, cuda_graphs, workers and gc inside the job
tune:
  budget_s: 300         # the time that `mltrace tune` may take
steps: null             # marks the tqdm bar of this length as the one that counts steps
