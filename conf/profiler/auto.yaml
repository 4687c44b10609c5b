# ncu for the built-in server where it can run, and wherever a kernel, grid or survey is asked for.
defaults:
  - ncu
  - _self_

auto: true
