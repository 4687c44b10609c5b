# The keys of every job. `--help` prints this file from the next paragraph on.
defaults:
  - _self_
  # mltrace uses none of these parts of Hydra, and composing them would delay every job.
  - override /hydra/output: null
  - override /hydra/help: null
  - override /hydra/hydra_help: null
  - override /hydra/hydra_logging: null
  - override /hydra/job_logging: null

name: null              # the run's name; a sweep adds the settings that differ
tags: {}                # tags.NAME=VALUE: MLflow tags
env: {}                 # env.NAME=VALUE: the job's environment; null removes a variable
args: {}                # args.K=V gives `--K V`; [] is a bare flag, null drops one
arg_style: space        # how args are written: space (--K V), equals (--K=V) or bare (K=V)
paths: {}               # paths.NAME=PATH: for recipes to use as ${paths.NAME}
vars: {}                # vars.NAME=VALUE: use it as '${vars.NAME}', after `--` or in other keys
patterns: {}            # patterns.NAME=REGEX: your own log lines, 'it (?P<step>\d+) (?P<loss>\S+)'
gpus: null              # a count, or a list of ids; 0 runs on the CPU
cwd: null               # the job's working directory
python: null            # the job's interpreter; by default mltrace's own
observe: true           # watch the job's Python processes from inside; false injects nothing
memory_lines: false     # if a GPU runs out of memory, name the lines that hold it; costs up to 10%
check: false            # check that each arm computes what the baseline does, in a short extra pass
timeout_s: null         # stop the job after this long
stall_s: null           # stop the job, as `hung`, after this long without progress
stop:
  signals: null         # such as [INT,TERM]; by default INT after Ctrl-C, else TERM
  target: group         # who gets the signals: group (the process group) or main (one process)
  grace_s: 10           # the signals are spread over this time, and KILL follows
repeats: 1              # run each point this often, interleaved, or `auto`; verdicts need 2 or more
allow: []               # outcomes that do not fail the exit status, such as [oom]
verbose: false          # on a terminal, a sweep shows all that its jobs print
dry_run: false          # print the command and run nothing
parallel: false         # run points at the same time, each on `gpus` free GPUs of its own
resume: false           # true or a sweep's name: run only the points that it lacks a result for
shared_output: false    # true lets the runs of a sweep share the output path that you gave
compare:                # the comparison at the end of a sweep
  metric: null          # by default the job's speed
  better: null          # higher or lower, for a metric of your own
  min_effect_pct: 2     # a smaller difference counts as no difference
search:                 # let mltrace find the value of a key that takes whole numbers
  key: null             # such as bs or vars.workers; the search starts from the key's value
  goal: null            # largest (that runs; the default) or best (by compare.metric)
  max: null             # the largest value to try; by default 1,024 times the first
secrets:                # names of variables, flags or keys; * stands for any text
  names: []             # mask these too, such as [LICENCE_CODE]
  exempt: []            # never treat these as secrets because of their names
telemetry:
  hz: 10                # GPU samples a second; fields that are slow to read get fewer
tracking:
  uri: null             # a store, or offline; by default MLFLOW_TRACKING_URI, else ./mlflow.db
  experiment: mltrace   # the MLflow experiment
  wait_s: 20            # at exit, give up on a server after this long without progress

# hydra/launcher=slurm submits the points as jobs: hydra.launcher.partition, .timeout_min,
# .cpus_per_task, .mem_gb and so on. hydra/sweeper=optuna searches: hydra.sweeper.n_trials.
