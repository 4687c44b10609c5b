# The keys that profiler=timeline adds. `--help` prints this file from the next paragraph on.
defaults:
  - /timeline_profiler_schema@_here_
  - _self_

steps: 5                # steps to trace with torch.profiler
start: null             # the first of them; by default, as soon as the pace is steady
ranks: 0                # the ranks to trace: one, a list such as [0,4], or all
shapes: null            # record the inputs' shapes, which FLOPs need; by default, except in a server
