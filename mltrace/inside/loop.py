"""Follow the training loop of this process, and record it in spans.

A span is the steps of about a tenth of a second. Within it a step only adds to some counters, which
is why a step costs microseconds and a long job needs no more memory than a short one.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from threading import get_ident
from typing import Any

from . import batches, files, memory, records
from .gpu import GpuClock
from .hooks import Call, part
from .steps import StepCounter
from .stop import Stop
from .totals import Totals
from .window import Window

# Spans start short after a pause, so that frequent pauses still leave some spans without one. They
# double up to the usual length, which grows slowly in a long job.
_FIRST_SPAN_S, _USUAL_SPAN_S, _LONGEST_SPAN_S = 0.002, 0.1, 1.0
_SPAN_SHARE_OF_JOB = 0.001
# Memory is recorded this often, and also each time the count of steps has grown by this factor.
_MEMORY_EVERY_S, _MEMORY_STEPS_FACTOR = 1.0, 1.1
# Batches without a step, as in an evaluation, are recorded this often to show that the job goes on.
_BATCH_EVERY_S = 0.5
# A script that calls `eval()` this many times, each within a few steps of the last, is not
# evaluating. It has a teacher or a frozen layer.
_ROUTINE_EVAL_CALLS, _ROUTINE_EVAL_GAP = 5, 3
# With until=N, a span ends at exactly this step.
_LAST_STEP = int(os.environ.get("MLTRACE_OBSERVER_STEPS") or 0)

COMPILER = part("compilation")
GPU_CLOCK = part("gpu_clock")
PAUSES = part("pauses")
TOTALS = part("totals")
WINDOW = part("profiler")


class _Span:
    def __init__(self, started: float, length_s: float) -> None:
        self.length_s = length_s
        self.due = started + length_s
        self.batches = 0
        # This becomes None if a batch has no clear size.
        self.samples: int | None = 0
        self.wait_s = 0.0
        # Each cause, with its seconds if they are known.
        self.pauses: dict[str, float] = {}


class Loop:
    def __init__(self, torch: Any) -> None:
        self.totals = Totals(torch)
        self.counter = StepCounter()
        self.stop = Stop()
        self.window = Window(torch)
        self.world_size = 1
        # While a CUDA graph is being captured, this lists the optimizers that step in it.
        self.captured: list[Any] | None = None
        # The thread that trains, and the GPU that holds its parameters.
        self.thread = get_ident()
        self.gpu: Any = None
        self._torch = torch
        self._span = _Span(0.0, 0.0)
        self._gpu_clock: GpuClock | None = None
        self._first_batch_time: float | None = None
        self._first_step_time = self._last_step_time = self._memory_due = 0.0
        # The step and the time at which the last span ended.
        self._recorded_step, self._recorded_time = 0, 0.0
        self._memory_step = 0
        self._awaits_backward = False
        self._data_replicas: int | None = None
        self._has_optimizer = False
        # The batches of the current step, and the most in any step in which no loader was started.
        self._step_batches = self._usual_batches = 0
        self._step_started_loader = False
        self._last_sizes: batches.BatchSizes | None = None
        # The latest steps with a call of `eval()` that followed each other closely.
        self._eval_steps: deque[int] = deque(maxlen=_ROUTINE_EVAL_CALLS + 1)
        self._evaluated: weakref.ref[Any] | None = None
        self._batch_due = 0.0

    def optimizer_created(self, optimizer: Any) -> None:
        self.counter.optimizer_created(id(optimizer))
        if not self._has_optimizer:
            self._has_optimizer = True
            records.write("optimizer")
        if not self.counter.steps:
            self.thread = get_ident()
            # Batches so far were for something else, such as a vocabulary.
            self._first_batch_time = None

    def optimizer_stepped(self, optimizer: Any) -> None:
        if self.captured is not None:
            self.captured.append(optimizer)
        elif self.counter.begins_step(id(optimizer)):
            self._last_step_time = records.now()
            if self.counter.steps > self.stop.last_step:
                self.stop.wait(PAUSES.threads_inside)
            if self._step_batches:
                self._look_for_evaluation()
            if self._last_step_time >= self._span.due or self.counter.steps == _LAST_STEP:
                if not self._first_step_time:
                    self._describe_process(optimizer)
                if self._gpu_clock:
                    GPU_CLOCK.run(self._gpu_clock.end_span, self.counter.steps)
                self._end_span()
                self.stop.look_for_request()
            # A profiler must start and stop in the same thread.
            if self.window.is_armed and get_ident() == self.thread:
                WINDOW.run(self._move_window, self.window)

    def _move_window(self, window: Window) -> None:
        try:
            is_disturbed = window.step_ended(self.counter.steps)
        except Exception:
            self.pause("trace")
            window.close()
            raise
        if is_disturbed:
            self.pause("trace")

    def _look_for_evaluation(self) -> None:
        """Notice a pass over another loader by the step's batches. One may be fetched ahead."""
        if not self._step_started_loader:
            self._usual_batches = max(self._usual_batches, self._step_batches)
        elif self._step_batches > self._usual_batches + 1 > 1:
            self._span.pauses["evaluation"] = self._span.due = 0.0
        self._step_batches, self._step_started_loader = 0, False

    def is_evaluating(self) -> bool:
        """Return whether a model has been put in eval mode since the last step, and still is."""
        model = self._evaluated() if self._evaluated else None
        is_paused = self.counter.steps > 0 and "eval_mode" in self._span.pauses
        return is_paused and model is not None and not model.training

    def eval_called(self, model: Any) -> None:
        self._evaluated = weakref.ref(model)
        step, steps = self.counter.steps, self._eval_steps
        if steps and step - steps[-1] > _ROUTINE_EVAL_GAP:
            steps.clear()
        if step not in steps:
            steps.append(step)
            if len(steps) < _ROUTINE_EVAL_CALLS:
                self.pause("eval_mode")
            elif len(steps) == _ROUTINE_EVAL_CALLS:
                records.write("routine", cause="eval_mode", after_step=steps[0])

    def pause(self, cause: str, seconds: float = 0.0) -> None:
        """Mark the current step as holding a pause. Other threads do not hold training up."""
        if get_ident() == self.thread:
            self._span.pauses[cause] = self._span.pauses.get(cause, 0.0) + seconds
            self._span.due = 0.0

    def loader_started(self, call: Call) -> None:
        loader, iterator = call.args[0], call.result
        size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        iterator._mltrace_sizes = batches.BatchSizes(size, loader.batch_sampler is not None)
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        if not self.counter.steps:
            self._data_replicas = getattr(sampler, "num_replicas", None)
        if get_ident() == self.thread:
            self._step_started_loader = True
            self._waited_for_loader(call)

    def batch_fetched(self, call: Call) -> None:
        sizes = getattr(call.args[0], "_mltrace_sizes", None)
        if sizes is None or get_ident() != self.thread:
            return
        self._waited_for_loader(call)
        # Two loaders that feed one step may hold different samples, or inputs and their labels.
        is_second_loader = (
            self._step_batches and sizes.has_counted and sizes is not self._last_sizes
        )
        span, samples = self._span, None if is_second_loader else sizes.count(call.result)
        self._last_sizes = sizes
        self._step_batches += 1
        span.batches += 1
        span.samples = None if samples is None or span.samples is None else span.samples + samples
        self.counter.batches += 1
        if call.started >= self._batch_due:
            self._batch_due = call.started + _BATCH_EVERY_S
            records.write("batch")

    def _waited_for_loader(self, call: Call) -> None:
        self._span.wait_s += records.now() - call.started
        if not self._torch.is_grad_enabled():
            self.pause("no_grad")
        elif self._first_batch_time is None:
            self._first_batch_time = call.started

    def backward_begins(self) -> None:
        """Record, once in a span, how long the rank took from its last step to this point.

        Ranks wait for each other in the backward pass, so this is the time of a rank's own work.
        """
        if self._awaits_backward and self.captured is None and not self._span.pauses:
            self._awaits_backward = False
            if self._gpu_clock:
                GPU_CLOCK.run(self._gpu_clock.measure, "forward", self._recorded_step)
            else:
                seconds = records.now() - self._recorded_time
                records.write("forward", step=self._recorded_step, seconds=seconds)

    def close(self) -> None:
        """Record the last steps, as the process exits."""
        if self.counter.steps > self._recorded_step:
            # What the job did after its last step, such as a final checkpoint, is in no span.
            self._span.pauses = {"exit": 0.0}
            self._end_span()
        if self._gpu_clock and self.captured is None:
            GPU_CLOCK.run(self._gpu_clock.write_finished)
        WINDOW.run(self.window.close)

    def _describe_process(self, optimizer: Any) -> None:
        self._first_step_time = self._last_step_time
        files.training_begins()
        # The thread that trains may not be the one that made the optimizer. But autograd's own
        # threads, which Python knows only as dummies, just step it during the backward pass.
        threads = [thread for thread in threading.enumerate() if thread.ident == get_ident()]
        if threads and not isinstance(threads[0], threading._DummyThread):
            self.thread = get_ident()
        if isinstance(optimizer, self._torch.nn.Module):
            # DeepSpeed's engine, whose parameters may be kept on the host.
            parameters, devices = list(optimizer.parameters()), [optimizer.device]
        else:
            groups = getattr(optimizer, "param_groups", [])
            parameters = [parameter for group in groups for parameter in group["params"]]
            devices = [parameter.device for parameter in parameters]
        device = next((device for device in devices if device.type == "cuda"), None)
        if device is not None and self._torch.cuda.is_initialized():
            self.gpu, self._gpu_clock = device, GpuClock(self._torch, device)
        rank, self.world_size = records.rank_and_world_size()
        records.write(
            "process",
            rank=rank,
            world_size=self.world_size,
            data_replicas=self._data_replicas,
            parameters=len(parameters),
            first_batch_time=self._first_batch_time,
        )

    def _end_span(self) -> None:
        span, time = self._span, self._last_step_time
        COMPILER.run(self._check_compilations)
        TOTALS.run(self._check_memory, time)
        records.write(
            "span",
            step=self.counter.steps,
            time=time,
            batches=span.batches,
            samples=span.samples,
            wait_s=span.wait_s,
            unclear_steps=self.counter.unclear_steps,
            pauses=span.pauses,
        )
        grown_s = min((time - self._first_step_time) * _SPAN_SHARE_OF_JOB, _LONGEST_SPAN_S)
        length_s = min(max(2 * span.length_s, _FIRST_SPAN_S), max(_USUAL_SPAN_S, grown_s))
        self._span = _Span(time, 0.0 if span.pauses else length_s)
        self._recorded_step, self._recorded_time = self.counter.steps, time
        self._awaits_backward = True
        self._batch_due = time + length_s + _BATCH_EVERY_S

    def _check_compilations(self) -> None:
        if self.totals.check_compilations():
            self._span.pauses["compilation"] = 0.0

    def _check_memory(self, time: float) -> None:
        if time >= self._memory_due:
            self._memory_due = time + _MEMORY_EVERY_S
            self.totals.check_memory()
        elif self.counter.steps < _MEMORY_STEPS_FACTOR * self._memory_step:
            return
        self._memory_step = self.counter.steps
        memory.record_use(self._torch, self.counter.steps)
