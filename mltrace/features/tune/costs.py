"""Say from a job's profile where its step's time goes, in the terms of the speed-ups."""

from mltrace.features.traces import classes
from mltrace.features.traces.profile import PYTHON, Phase, Profile
from mltrace.features.tune.speedups import Costs
from mltrace.record.run import Run

# The host's usual time for a launch in eager mode, Python included.
_LAUNCH_S = 20e-6
# Launches that take this share of a step may hold the GPU up, even if the profile hid them.
_HOST_BOUND_SHARE = 0.4
_SMALL_WORK = ("elementwise", "normalization", "reduction", "indexing", classes.UNFUSED_ATTENTION)
# Without a profile, each kind of work is taken to have this share of a step.
_UNKNOWN_SHARE = 0.2


def of(profile: Profile | None, run: Run) -> Costs:
    """`profile` is that of the job as it is. `run` may have speed-ups, and so other waits."""
    step_s = run.metrics["step_time_s"]
    shares = (run.metrics.get(key, 0) / 100 for key in ("input_wait_pct", "garbage_collection_pct"))
    wait_s, collection_s = (share * step_s for share in shares)
    if profile is None:
        return Costs(wait_s, collection_s, *[_UNKNOWN_SHARE * step_s] * 6)

    def seconds(*names: str) -> float:
        return min(sum(row.seconds for row in profile.rows if row.work_class in names), step_s)

    launch_s = _LAUNCH_S if profile.on_gpu else 0
    is_host_bound = launch_s * profile.launches > _HOST_BOUND_SHARE * step_s
    idle_s = step_s * (1 - run.metrics.get("gpu/steady_util_pct", 0) / 100)
    launches_s = min(launch_s * profile.launches, idle_s)
    updates = [place for place in profile.fitted_places if place.phase == Phase.OPTIMIZER]
    # The host also handles each parameter by itself, and a module has about one.
    handling_s = min(launch_s * len(profile.modules), idle_s) if updates else 0
    python_s = sum(place.seconds for place in profile.fitted_places if place.work_class == PYTHON)
    return Costs(
        data_wait=wait_s,
        garbage_collection=collection_s,
        launches=launches_s if is_host_bound else min(launches_s, profile.idle_s),
        optimizer=handling_s + sum(place.seconds + launch_s * place.calls for place in updates),
        fp32_matmuls=seconds(classes.FP32_MATMUL),
        matmuls=seconds(classes.MATMUL),
        convolutions=seconds("convolution"),
        small_work=seconds(*_SMALL_WORK) + python_s,
    )
