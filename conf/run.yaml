defaults:
  - run_schema
  - common
  - _self_
  - experiment: null
  - arm: null

# experiment=NAME picks a recipe: profile_command, or your own.
command: []             # for recipes; the words after `--` are added to it
steps: null             # marks the tqdm bar of this length as the one that counts steps
