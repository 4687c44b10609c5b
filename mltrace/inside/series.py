"""Record one kind of step in spans, and choose the kind that is the job's own.

A span is the steps of about a tenth of a second. Within it a step only adds to some counters, which
is why a step costs microseconds and a long job needs no more memory than a short one.

Until an optimizer steps, everything that repeats has a series of its own. The choice among them is
made again after each span, so the last choice goes by the whole run.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection

from . import records
from .gpu import GpuClock
from .work import Totals

OPTIMIZER, BACKWARD, FUNCTION, BATCH, FORWARD = (
    "optimizer",
    "backward",
    "function",
    "batch",
    "forward",
)
# Spans start short after a pause, so that frequent pauses still leave some spans without one. They
# double up to the usual length, which grows slowly in a long job.
_FIRST_SPAN_S, _USUAL_SPAN_S, _LONGEST_SPAN_S = 0.002, 0.1, 1.0
_SPAN_SHARE_OF_JOB = 0.001
# A script that calls `eval()` this many times, each within a few steps of the last, is not
# evaluating. It has a teacher or a frozen layer.
_ROUTINE_EVAL_CALLS, _ROUTINE_EVAL_GAP = 5, 3
# A process with this many backward passes is training, and its other loops only evaluate.
_TRAINING_BACKWARDS = 5
# The backward pass is not the step if a batch takes this many of them, as in a GAN or an attack.
_BACKWARDS_IN_BATCH = 1.5
# A kind of step is passed over if it went on for less than this share of the longest one's time.
_MIN_TIME_SHARE = 0.3
# What happened less often may only have come before the loop, and after it.
_MIN_STEPS = 3
_ORDER = (OPTIMIZER, BACKWARD, FUNCTION, BATCH, FORWARD)


class Series:
    def __init__(
        self, kind: str, name: str, has_gradients: bool | None, began: float | None
    ) -> None:
        """`has_gradients` is None for the batches that no module was called on."""
        self.kind, self.name, self.has_gradients, self.began = kind, name, has_gradients, began
        # The records of the optimizer's steps have no such field.
        self.fields = {} if kind == OPTIMIZER else {"series": f"{kind}-{id(self):x}"}
        self.steps = 0
        # Of a model's calls: its parameters.
        self.size = 1
        self.first_time = self.time = self.due = self.length_s = 0.0
        # What holds up the current step: each cause, with its seconds if they are known.
        self.pauses: dict[str, float] = {}
        self.gpu_clock: GpuClock | None = None
        # The step, the time and the work at which the last span ended.
        self.recorded_step, self.recorded_time = 0, 0.0
        self.totals: Totals = {}
        # The latest steps with a call of `eval()` that followed each other closely.
        self._eval_steps: deque[int] = deque(maxlen=_ROUTINE_EVAL_CALLS + 1)

    def pause(self, cause: str, seconds: float = 0.0) -> None:
        self.pauses[cause] = self.pauses.get(cause, 0.0) + seconds
        self.due = 0.0

    def eval_called(self) -> None:
        steps = self._eval_steps
        if steps and self.steps - steps[-1] > _ROUTINE_EVAL_GAP:
            steps.clear()
        if self.steps not in steps:
            steps.append(self.steps)
            if len(steps) < _ROUTINE_EVAL_CALLS:
                self.pause("eval_mode")
            elif len(steps) == _ROUTINE_EVAL_CALLS:
                records.write("routine", cause="eval_mode", after_step=steps[0], **self.fields)

    def end_span(self, **fields: object) -> None:
        time, self.first_time = self.time, self.first_time or self.time
        records.write(
            "span", step=self.steps, time=time, pauses=self.pauses, **fields, **self.fields
        )
        grown_s = min((time - self.first_time) * _SPAN_SHARE_OF_JOB, _LONGEST_SPAN_S)
        length_s = min(max(2 * self.length_s, _FIRST_SPAN_S), max(_USUAL_SPAN_S, grown_s))
        self.length_s = 0.0 if self.pauses else length_s
        self.due, self.pauses = time + self.length_s, {}
        self.recorded_step, self.recorded_time = self.steps, time


def choose(every: Collection[Series]) -> Series | None:
    """Return the series whose steps are the job's, as far as the run so far shows."""
    known = [series for series in every if series.steps > (series.kind != OPTIMIZER)]
    known = [series for series in known if series.steps >= _MIN_STEPS] or known
    backwards = max((series.steps for series in known if series.kind == BACKWARD), default=0)
    if backwards >= _TRAINING_BACKWARDS:
        known = [series for series in known if series.has_gradients]
    # An earlier pass over the data that fed no module only computed its mean or its vocabulary.
    last_time = max((one.time for one in known if one.has_gradients is not None), default=0.0)
    known = [one for one in known if one.has_gradients is not None or one.time > last_time]
    longest_s = max((series.time - series.first_time for series in known), default=0.0)
    known = [one for one in known if one.time - one.first_time >= _MIN_TIME_SHARE * longest_s]
    batches = [one.steps for one in known if one.kind == BATCH and one.has_gradients]
    if batches and backwards >= _BACKWARDS_IN_BATCH * (batches[0] + 1):
        known = [series for series in known if series.kind != BACKWARD]
    return min(
        known,
        key=lambda one: (one.has_gradients is None, _ORDER.index(one.kind), -one.steps * one.size),
        default=None,
    )
