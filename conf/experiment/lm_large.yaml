# @package _global_
# The built-in language model at a size that loads an H100: 304 million parameters.
steps: 60
lr: 3e-4
args:
  layers: 24
  width: 1024
  heads: 16
  seq_len: 1024
