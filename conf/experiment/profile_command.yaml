# @package _global_
# A project's smoke script, from the project's root. The words after `--` are passed on to it.
name: profile
paths:
  project: ???
cwd: ${paths.project}
command: [bash, scripts/run_stage1_smoke.sh]
