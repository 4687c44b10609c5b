# @package _global_
name: E5_bs64_nocompile
bs: 64
compile: false
# This arm looks for the memory limit.
allow: [oom]
