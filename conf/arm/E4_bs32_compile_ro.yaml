# @package _global_
name: E4_bs32_compile_ro
bs: 32
compile: reduce-overhead
