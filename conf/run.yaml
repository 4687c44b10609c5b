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
steps: null             # marks the tqdm bar of this length as the one that counts steps
