# @package _global_
profiler: null
