# @package _global_
name: E3_bs16_compile_ro
bs: 16
compile: reduce-overhead
