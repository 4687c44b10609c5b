defaults:
  - run_schema
  - common
  - _self_
  - profiler: none
  - experiment: null
  - arm: null

# experiment=NAME picks a recipe: profile_command, or your own.
command: []             # for recipes; the words after `--` are added to it
samples_per_step: null  # over all processes, with gradient accumulation
until: null             # stop with the outcome ok: once the pace is `steady`, or after N steps
steps: null             # marks the tqdm bar of this length as the one that counts steps
