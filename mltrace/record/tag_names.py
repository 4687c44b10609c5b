"""The name of every tag that mltrace sets on a run. Stored runs have them, so none may change."""

# Any tag without one of these prefixes is the user's.
OWN_PREFIXES = ("mltrace.", "mlflow.")

# What the run is, and how it ended.
ID = "mltrace.id"
KIND = "mltrace.kind"
SWEEP = "mltrace.sweep"
OUTCOME = "mltrace.outcome"
CAUSE = "mltrace.cause"
# The value of a CauseKind, and as JSON the other fields of the cause, if it has any.
CAUSE_KIND = "mltrace.cause_kind"
CAUSE_FIELDS = "mltrace.cause_fields"
FINDING_PREFIX = "mltrace.finding."
# As JSON, the figures of the finding of the same name.
FIGURES_PREFIX = "mltrace.figures."
STEP_TIME_FROM = "mltrace.step_time_from"
STEP_NAME = "mltrace.step_name"
TOKENS_PER_STEP_FROM = "mltrace.tokens_per_step_from"
SAMPLES_PER_STEP_FROM = "mltrace.samples_per_step_from"
# The values of that tag for a count that the config gave, and that nothing measured.
FROM_CONFIG = ("tokens_per_step", "samples_per_step", "bs x processes")
TOKENS_GIVEN, SAMPLES_GIVEN, SAMPLES_FROM_BS = FROM_CONFIG
# As JSON, the Unix times of the "start" and the "end" of the job's work. A training's work starts
# when its first step ends, as what it writes before that is a download or a compiler's cache.
WORK_SPAN = "mltrace.work_span"
# As JSON, {PATH: MTIME} of files that were modified during the sweep, and read before a first step.
LOADED = "mltrace.loaded"
# COLD if torch.compile had to build any of the job's graphs, and WARM if it loaded them all.
COMPILER_CACHE = "mltrace.compiler_cache"
COLD, WARM = CACHE_STATES = ("cold", "warm")
# On the run of a search: what it found, with one sentence on each line.
SEARCH = "mltrace.search"
# With check=true: whether the run computes what the first of its sweep does, and why.
CHECK = "mltrace.check"
CHECK_REASON = "mltrace.check_reason"
# With `speedups`: those that took effect, as in [tf32,compile].
SPEEDUPS = "mltrace.speedups"
# MLflow shows this tag as the run's description.
DESCRIPTION = "mlflow.note.content"
# MLflow draws the run in this colour.
COLOR = "mlflow.runColor"
# What people add with `mltrace note` and `mltrace exclude`.
NOTE_PREFIX = "mltrace.note."
EXCLUDED = "mltrace.excluded"

# The machine and the code.
HOST = "mltrace.host"
GPU = "mltrace.gpu"
DRIVER = "mltrace.driver"
POWER_LIMIT_W = "mltrace.power_limit_w"
SOURCE_NAME = "mlflow.source.name"
COMMIT = "mlflow.source.git.commit"
GIT_DIRTY = "mltrace.git_dirty"
DIFF_SHA256 = "mltrace.diff_sha256"
SCRIPT_SHA256 = "mltrace.script_sha256"
PACKAGES_SHA256 = "mltrace.packages_sha256"

# Hashes of the config and of the code, by which a sweep is resumed.
POINT = "mltrace.point"
CODE_SHA256 = "mltrace.code_sha256"
# A keyed hash of the config's masked values, which tells apart runs that differ only in those.
MASKED_VALUES = "mltrace.masked_values"
# The run that this one reproduces, and the failed runs that it replaces in a resumed sweep.
REPRODUCES = "mltrace.reproduces"
REPLACES = "mltrace.replaces"
# On each run of `mltrace bisect`: GOOD..BAD.
BISECTS = "mltrace.bisects"
# On each run of `mltrace tune`: "survey", "trial" or "confirmation".
TUNE_STAGE = "mltrace.tune_stage"
# On the run that `mlflow run` made, if no job was recorded in it.
DRY_RUN = "mltrace.dry_run"
RESUMES = "mltrace.resumes"

# A job of several nodes.
NODES = "mltrace.nodes"
NODE_RANK = "mltrace.node_rank"
RENDEZVOUS = "mltrace.rendezvous"

# The run's profiler. TIMED_UNDER names it again if it distorted the run's timings.
PROFILER = "mltrace.profiler"
TIMED_UNDER = "mltrace.timed_under"
# The kernel that Nsight Compute captured.
NCU = "mltrace.ncu"
LAUNCH_SKIP = "mltrace.launch_skip"
KERNEL = "mltrace.kernel"
KERNEL_GRID = "mltrace.kernel_grid"
KERNEL_CACHE = "mltrace.kernel_cache"
KERNEL_BOUND = "mltrace.kernel_bound"

# Attention runs.
KV_PAGES = "mltrace.kv_pages"
CURVE_KV_LENGTH = "mltrace.curve_kv_length"
ROOFLINE = "mltrace.roofline"

# An imported run's source, its layout, and where the times of its GPU samples came from.
IMPORTED = "mltrace.imported"
IMPORTED_LAYOUT = "mltrace.imported_layout"
GPU_SAMPLE_TIMES = "mltrace.trace_times"

# The state of the stored data.
MANIFEST_SHA256 = "mltrace.manifest_sha256"
REPAIRED = "mltrace.repaired"
# On a run that was closed before all its artifacts were uploaded: why they are missing.
UPLOAD_INCOMPLETE = "mltrace.upload_incomplete"
