defaults:
  - train_schema
  - common
  - _self_
  - profiler: none
  - experiment: null
  - arm: null

# experiment=NAME picks a recipe: lm_large, train_smoke, train_series, or your own.
script: null            # your training script; by default a small language model
# ${unless:KEY,V} is V, except that it is null if KEY is set and no other key refers to this one.
bs: ${unless:script,16}  # --batch_size, per process; null drops this flag and the next three
samples_per_step: null  # over all processes, with accumulation; a number or a product, as in 8*4
tokens_per_step: null   # the same for tokens; by default both are counted at the model's input
step_on: auto           # what ends a step: optimizer, backward, batch, forward, or a function's name
steps: ${unless:until,100}  # --max_steps
until: null             # stop with the outcome ok: once the pace is `steady`, or after N steps
speedups: []            # apply any of tf32, bf16, fused_optimizer, cudnn_benchmark, channels_last,
                        # compile, cuda_graphs, workers and gc inside the job
tune:
  budget_s: 300         # the time that `mltrace tune` may take
log_steps: 10           # --log_steps
lr: ${unless:script,0.001}  # --lr
compile: false          # true gives --torch_compile 1; a mode also gives --compile_mode MODE
nproc: null             # processes; by default one for each of gpus, else 1
nodes:                  # start mltrace on each node, in a shared folder; under srun, leave these
  count: null
  rank: null            # of this node, from 0
  master: null          # the address of node 0
  port: null            # on node 0, by default 29500; each point of a sweep takes the next one
torchrun:               # torchrun's own flags, written like args
  standalone: []
