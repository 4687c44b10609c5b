# @package _global_
name: E1_bs16_nocompile
bs: 16
compile: false
