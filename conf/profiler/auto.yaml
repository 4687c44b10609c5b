# Use ncu if a kernel, a grid or a survey is asked for, and for the built-in server if ncu can run.
defaults:
  - ncu
  - _self_

auto: true
