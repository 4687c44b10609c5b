"""Follow the loop of this process: its steps, its pauses, and the work that it is given."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any

from . import batches, files, lines, memory, records, replicas, series
from .calls import CALLS
from .gpu import GpuClock
from .hooks import Call, part
from .loaders import Loaders
from .series import BACKWARD, BATCH, FORWARD, FUNCTION, OPTIMIZER, Series
from .steps import StepCounter
from .stop import Stop
from .tally import Reading, Tally
from .totals import Totals
from .window import Window
from .work import Work

# Memory is recorded this often, and also each time the count of steps has grown by this factor.
_MEMORY_EVERY_S, _MEMORY_STEPS_FACTOR = 1.0, 1.1
# If an optimizer's steps are this short, their work is counted only in one span out of so many.
_SHORT_STEP_S, _SAMPLED_SPANS = 0.002, 8
# With until=N, a span ends at exactly this step.
_LAST_STEP = int(os.environ.get("MLTRACE_OBSERVER_STEPS") or 0)
# A kind of step, or the dotted name of a function. It is empty if the observer is to choose.
STEP_ON = os.environ.get("MLTRACE_OBSERVER_STEP_ON", "")
# Another model's calls become the steps once it has done this many times the work.
_TAKES_OVER = 2
_ONLY_OPTIMIZER = {OPTIMIZER}
_KINDS = {"": {OPTIMIZER, BACKWARD, FUNCTION, BATCH, FORWARD}, OPTIMIZER: _ONLY_OPTIMIZER}

COMPILER = part("compilation")
GPU_CLOCK = part("gpu_clock")
PAUSES = part("pauses")
STEPS = part("steps")
TOTALS = part("totals")
WINDOW = part("profiler")
WORK = part("work")


class Loop:
    def __init__(self, torch: Any) -> None:
        """`torch` is None in a process whose steps are a function's calls, if it has no torch."""
        self.totals = Totals(torch)
        self.counter = StepCounter()
        self.stop = Stop()
        self.window = Window(torch)
        self.loaders = Loaders()
        self.work = Work(torch, self.loaders)
        self.world_size = 1
        # While a CUDA graph is being captured, this lists what each replay of it will amount to.
        self.captured: list[Callable[[], None]] | None = None
        CALLS.thread = get_ident()
        CALLS.rest(False)
        # The GPU that the loop uses.
        self.gpu: Any = None
        self._torch = torch
        # The kinds of step that may be the job's, all their series, and the one that is so far.
        self._kinds = _KINDS.get(STEP_ON, {STEP_ON})
        self._series: dict[object, Series] = {}
        self._leader: Series | None = None
        # The models that have done the most work, without gradients and with them.
        self._main_models: dict[bool, Tally] = {}
        # Whether a model has been called on the latest batch with gradients. None if none has.
        self._batch_gradients: bool | None = None
        self._memory_due = 0.0
        self._memory_step = self._parameters = 0
        self._awaits_backward = self._has_optimizer = self._is_traced = False
        self._rested_spans, self._closure_step = 0, -1
        self._evaluated: weakref.ref[Any] | None = None

    @property
    def steps(self) -> int:
        return self._leader.steps if self._leader else 0

    def optimizer_created(self, optimizer: Any) -> None:
        self.counter.optimizer_created(id(optimizer))
        if not self._has_optimizer:
            self._has_optimizer = True
            records.write("optimizer")
        if not self.counter.steps:
            CALLS.thread = get_ident()
            # Batches so far were for something else, such as a vocabulary.
            self.loaders.first_training_time = None

    def optimizer_stepped(self, optimizer: Any) -> None:
        if self.captured is not None:
            self.captured.append(partial(self.optimizer_stepped, optimizer))
        elif OPTIMIZER in self._kinds and self.counter.begins_step(id(optimizer)):
            if OPTIMIZER not in self._series:
                self._training_begins(optimizer)
            self._step(self._series[OPTIMIZER], self.counter.steps)

    def _training_begins(self, optimizer: Any) -> None:
        """From now on, only the optimizer's steps count."""
        own = Series(OPTIMIZER, "", True, self.loaders.first_training_time)
        self._kinds, self._series = _ONLY_OPTIMIZER, {OPTIMIZER: own}
        files.training_begins()
        # The thread that trains may not be the one that made the optimizer. But autograd's own
        # threads, which Python knows only as dummies, just step it during the backward pass.
        threads = [thread for thread in threading.enumerate() if thread.ident == get_ident()]
        if threads and not isinstance(threads[0], threading._DummyThread):
            CALLS.thread = get_ident()
        if isinstance(optimizer, self._torch.nn.Module):
            # DeepSpeed's engine, whose parameters may be kept on the host.
            parameters, devices = list(optimizer.parameters()), [optimizer.device]
        else:
            groups = getattr(optimizer, "param_groups", [])
            parameters = [parameter for group in groups for parameter in group["params"]]
            devices = [parameter.device for parameter in parameters]
        self._parameters = len(parameters)
        self.gpu = next((device for device in devices if device.type == "cuda"), None)

    def backward_ended(self, accumulates: bool) -> None:
        """Count a backward pass. That of `autograd.grad` accumulates no gradients."""
        # One within a module's call computes the model's output, such as a force.
        if CALLS.depth or get_ident() != CALLS.thread:
            return
        if self.captured is not None:
            self.captured.append(partial(self.backward_ended, accumulates))
            return
        # An optimizer such as L-BFGS repeats its closure on one batch.
        is_repeated = bool(STEPS.threads_inside) and self._closure_step == self.counter.steps
        if STEPS.threads_inside:
            self._closure_step = self.counter.steps
        self.work.backwards += (accumulates or BACKWARD in self._kinds) and not is_repeated
        if BACKWARD in self._kinds:
            self._batch_gradients = True
            self._count(BACKWARD, BACKWARD, "", True, self.loaders.first_training_time)

    def function_returned(self, call: Call) -> None:
        """Count a call of the function that `step_on` names."""
        self.claim()
        self._count(FUNCTION, FUNCTION, STEP_ON, True, call.started)

    def generated(self, call: Call, method: str, read: Callable[[Any, Call], Reading]) -> None:
        """Count a call of `generate` or of a pipeline. In a training, it is no work of a step's."""
        if self._kinds is _ONLY_OPTIMIZER:
            self.work.inferences += get_ident() == CALLS.thread
        elif not CALLS.depth and self.claim():
            tally = self.work.tally(call.args[0], False)
            self._add(tally, *read(self._torch, call))
            if FUNCTION in self._kinds:
                name = type(call.args[0]).__name__ + method
                self._count(FUNCTION, (FUNCTION, name), name, False, call.started)

    def module_called(self, call: Call) -> None:
        (module, args), has_gradients = call.args, self._torch.is_grad_enabled()
        if not has_gradients and self._kinds is _ONLY_OPTIMIZER:
            self.work.inferences += get_ident() == CALLS.thread
            return
        if not (get_ident() == CALLS.thread or self.claim()):
            return
        tally = self.work.tally(module, has_gradients)
        if reading := tally.read(args, call.kwargs):
            self._add(tally, *reading)
            if FORWARD in self._kinds:
                call.result, call.started = tally, records.now()

    def claim(self) -> bool:
        """Return whether this thread runs the loop. It takes over one that does not train."""
        if get_ident() != CALLS.thread and not (self._has_optimizer or CALLS.depth):
            # If the other thread goes on too, some calls of either are not seen.
            self.work.handovers += any(one.ident == CALLS.thread for one in threading.enumerate())
            CALLS.thread = get_ident()
        return get_ident() == CALLS.thread

    def _add(self, tally: Tally, counts: dict[str, int], paddings: tuple[Any, ...]) -> None:
        if self.captured is not None:
            self.captured.append(partial(self._add, tally, counts, paddings))
            return
        self._batch_gradients = self._batch_gradients or tally.has_gradients
        self.work.called[tally.id] = tally
        tally.add(counts)
        # A trace must not show the kernels that count padding.
        for padding in () if self._is_traced else paddings:
            self.work.padding.add(tally.id, *padding)

    def module_returned(self, tally: Tally, started: float) -> None:
        if self.captured is not None:
            self.captured.append(partial(self.module_returned, tally, started))
            return
        main = self._main_models.setdefault(tally.has_gradients, tally)
        if tally is main or tally.weight > _TAKES_OVER * main.weight:
            self._main_models[tally.has_gradients] = tally
            if tally not in self._series:
                began = started if tally.calls == 1 else None
                self._series[tally] = Series(FORWARD, tally.model.name, tally.has_gradients, began)
                self._series[tally].size = max(tally.model.parameters, 1)
            self._step(self._series[tally], tally.calls)

    def _count(self, kind: str, key: object, *about: Any) -> None:
        """Add a step to a series, which is made from `about` if it is new."""
        if key not in self._series:
            self._series[key] = Series(kind, *about)
        self._step(self._series[key], self._series[key].steps + 1)

    def _step(self, own: Series, steps: int) -> None:
        own.steps, own.time = steps, records.now()
        if own is self._leader:
            if steps > self.stop.last_step:
                self.stop.wait(PAUSES.threads_inside)
            if self.loaders.in_step and self.loaders.end_step():
                own.pause("evaluation")
        if own.time >= own.due or steps == _LAST_STEP:
            self._choose_leader()
            if own.gpu_clock is None and self._find_gpu():
                own.gpu_clock = GpuClock(self._torch, self.gpu, own.fields)
            if own.gpu_clock:
                GPU_CLOCK.run(own.gpu_clock.end_span, steps)
            WORK.run(self.work.padding.count, own.time)
            self._end_span(own)
            if own is self._leader:
                self.stop.look_for_request()
        # A profiler must start and stop in the same thread.
        if (
            self.window.is_armed
            and own is self._leader
            and get_ident() == CALLS.thread
            and self._torch
        ):
            WINDOW.run(self._move_window, self.window)

    def _find_gpu(self) -> bool:
        if self._torch is None or not self._torch.cuda.is_initialized():
            return False
        if self.gpu is None and OPTIMIZER not in self._series:
            self.gpu = self.work.gpu()
        return self.gpu is not None

    def _choose_leader(self) -> None:
        leader = series.choose(self._series.values())
        if leader is None or leader is self._leader:
            return
        self._leader, self._memory_step = leader, 0
        self.loaders.end_step()
        rank, self.world_size = records.rank_and_world_size()
        is_chosen = not STEP_ON and leader.kind != OPTIMIZER
        is_training = leader.kind == OPTIMIZER or bool(leader.has_gradients and self.work.backwards)
        may_train = is_chosen and not is_training and lines.mentions_training()
        records.write(
            "process",
            rank=rank,
            world_size=self.world_size,
            data_replicas=0,
            parameters=self._parameters,
            first_batch_time=leader.began,
            prefetched=self.loaders.prefetched,
            step_kind=leader.kind,
            step_name=leader.name,
            is_chosen=is_chosen,
            is_training=is_training,
            may_train=may_train,
            **leader.fields,
        )
        WORK.run(replicas.record, self.work.modules, self.loaders.replicas, self.world_size)
        if self._torch:
            awaits_training = may_train or (is_chosen and self._has_optimizer)
            WINDOW.run(self.window.start_again, is_training, awaits_training)

    def _move_window(self, window: Window) -> None:
        self._is_traced = False
        try:
            self._is_traced = window.step_ended(self.steps)
        except Exception:
            self.pause("trace")
            window.close()
            raise
        if self._is_traced:
            self.pause("trace")

    def is_evaluating(self) -> bool:
        """Return whether a model has been put in eval mode since the last step, and still is."""
        model = self._evaluated() if self._evaluated else None
        is_paused = self._leader is not None and "eval_mode" in self._leader.pauses
        return is_paused and model is not None and not model.training

    def eval_called(self, model: Any) -> None:
        self._evaluated = weakref.ref(model)
        for own in self._series.values() if get_ident() == CALLS.thread else ():
            if own.has_gradients:
                own.eval_called()

    def pause(self, cause: str, seconds: float = 0.0) -> None:
        """Mark the current step as holding a pause. Other threads do not hold the loop up."""
        for own in self._series.values() if get_ident() == CALLS.thread else ():
            if own.has_gradients or cause != "no_grad":
                own.pause(cause, seconds)

    def loader_started(self, call: Call) -> None:
        if get_ident() == CALLS.thread:
            self.loaders.started(call)
            self._asked_for_data(call.started)

    def batch_fetched(self, call: Call) -> None:
        sizes, loaders = getattr(call.args[0], "_mltrace_sizes", None), self.loaders
        if sizes is None:
            return
        needs_shape = sizes.is_stream or not CALLS.is_resting
        shape = batches.first_shape(call.result, self._torch.Tensor) if needs_shape else ()
        samples = sizes.take(shape)
        if get_ident() == CALLS.thread:
            loaders.wait_s += records.now() - call.started
            if loaders.first_training_time is None or not self._torch.is_grad_enabled():
                self._asked_for_data(call.started)
            if BATCH in self._kinds:
                self._batch_ended()
            self.counter.batches += 1
            loaders.add(sizes, samples, shape, call.started)

    def _asked_for_data(self, time: float) -> None:
        if not self._torch.is_grad_enabled():
            self.pause("no_grad")
        elif self.loaders.first_training_time is None:
            self.loaders.first_training_time = time

    def _batch_ended(self) -> None:
        """End a batch's step as the next batch arrives. What the job did with it decides which."""
        gradients, self._batch_gradients = self._batch_gradients, None
        if self.loaders.batches:
            began = self.loaders.first_time if self.loaders.batches == 1 else None
            self._count(BATCH, (BATCH, gradients), "", gradients, began)

    def backward_begins(self) -> None:
        """Record, once in a span, how long the rank took from its last step to this point.

        Ranks wait for each other in the backward pass, so this is the time of a rank's own work.
        """
        own = self._leader
        if own and self._awaits_backward and self.captured is None and not own.pauses:
            self._awaits_backward = False
            if own.gpu_clock:
                GPU_CLOCK.run(own.gpu_clock.measure, "forward", own.recorded_step)
            else:
                seconds = records.now() - own.recorded_time
                records.write("forward", step=own.recorded_step, seconds=seconds)

    def close(self) -> None:
        """Record the last steps, as the process exits."""
        self._choose_leader()
        own = self._leader
        if own and own is self._series.get((BATCH, self._batch_gradients)):
            own.steps, self._batch_gradients = own.steps + 1, None
        if own and own.steps > own.recorded_step:
            # What the job did after its last step, such as a final checkpoint, is in no span.
            own.pauses = {"exit": 0.0}
            self._end_span(own)
        if own and own.gpu_clock and self.captured is None:
            GPU_CLOCK.run(own.gpu_clock.write_finished)
            WORK.run(self.work.padding.write_finished)
        WINDOW.run(self.window.close)

    def _end_span(self, own: Series) -> None:
        if self._torch:
            COMPILER.run(self._check_compilations)
        if own is self._leader and self._torch:
            TOTALS.run(self._check_memory, own)
            self._awaits_backward = True
            self.loaders.recorded(own.time + own.length_s)
        before, own.totals = own.totals, self.work.totals()
        was_resting, steps = CALLS.is_resting, own.steps - own.recorded_step
        is_fast = (
            own.length_s >= _SHORT_STEP_S * _SAMPLED_SPANS
            and own.time - own.recorded_time < steps * _SHORT_STEP_S
        )
        self._rested_spans = (
            (self._rested_spans + 1) % _SAMPLED_SPANS if is_fast and own.kind == OPTIMIZER else 0
        )
        CALLS.rest(self._rested_spans > 0)
        own.end_span(
            unclear_steps=self.counter.unclear_steps,
            is_counted=not was_resting,
            **self.work.increase(before, own.totals),
        )

    def _check_compilations(self) -> None:
        if self.totals.check_compilations():
            for own in self._series.values():
                own.pause("compilation")

    def _check_memory(self, own: Series) -> None:
        if own.time >= self._memory_due:
            self._memory_due = own.time + _MEMORY_EVERY_S
            self.totals.check_memory()
        elif own.steps < _MEMORY_STEPS_FACTOR * self._memory_step:
            return
        self._memory_step = own.steps
        memory.record_use(self._torch, own.steps)
