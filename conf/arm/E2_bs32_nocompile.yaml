# @package _global_
name: E2_bs32_nocompile
bs: 32
compile: false
