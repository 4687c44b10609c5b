# The keys that profiler=ncu adds. `--help` prints this file from the next paragraph on.
defaults:
  - /ncu_profiler_schema@_here_
  - _self_

kernel: null            # a regular expression, found anywhere in the demangled name
top: null               # in a training, in place of kernel: capture the N longest kernels of a step
after_warmup: null      # open a server's capture only after its client has run once; by default where that can be done
grid: null              # such as [327,1,28]; by default the longest-running shape
survey: false           # only list kernels, grids and durations; with a grid, find its launch_skip
launch_skip: null       # capture an exact launch: skip this many that match, of any shape
launch_count: 1         # launches to capture, of each shape unless launch_skip is set
cache_control: all      # all flushes the caches before each pass (cold); none does not (warm)
clock_control: none     # base or boost lock the GPU's clocks
set: detailed
sections: [SchedulerStats, WarpStateStats, InstructionStats]
args: {}                # ncu's other flags, written like args
path: null              # by default on PATH, else in the CUDA toolkit
auto: false             # true under profiler=auto
