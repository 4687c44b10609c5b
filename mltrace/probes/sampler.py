"""A thread that samples the job's GPUs and processes into the run directory."""

import threading
from collections.abc import Callable, Sequence

from mltrace.probes.host import TreeProbe
from mltrace.probes.nvml import Device, Sample
from mltrace.record import clock
from mltrace.record.catalogue import GPU_FIELDS, HOST_FIELDS
from mltrace.record.rundir import RunDir
from mltrace.record.samples import SampleFile

_DEAR_EVERY_S = 1.0
_FLUSH_EVERY_S = 0.5
# A call into a sick driver can hang for good. The run must still end.
_JOIN_S = 5.0


class Sampler:
    def __init__(
        self,
        run: RunDir,
        devices: Sequence[Device],
        keeper_pid: int,
        hz: float,
        on_fault: Callable[[str, Exception], None],
    ) -> None:
        self._devices = devices
        self._tree = TreeProbe(keeper_pid)
        self._period_s = 1 / hz
        self._on_fault = on_fault
        self._host_file = SampleFile(run.host_samples, HOST_FIELDS)
        self._gpu_file = SampleFile(run.gpu_samples, GPU_FIELDS) if devices else None
        self._rows: list[tuple[float, str, Sample]] = []
        self._stopping = clock.Latch()
        self._thread = threading.Thread(target=self._loop, name="sampler", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Take a last full sample, so that the energy counter spans the whole job."""
        self._stopping.set()
        self._thread.join(_JOIN_S)

    def _loop(self) -> None:
        period_s = self._period_s if self._devices else _DEAR_EVERY_S
        due = dear_due = flush_due = clock.now()
        while True:
            last = self._stopping.is_set
            time = clock.now()
            # Half a period of slack keeps a slower rhythm from slipping by a whole one.
            dear = last or time >= dear_due - period_s / 2
            if dear:
                dear_due = time + _DEAR_EVERY_S
                self._guarded("sampling the job's processes", self._sample_host)
            self._guarded("sampling the GPUs", self._sample_gpus, dear)
            if last or time >= flush_due - period_s / 2:
                flush_due = time + _FLUSH_EVERY_S
                self._guarded("writing samples", self._flush)
            if last:
                break
            due = max(due + period_s, clock.now())
            self._stopping.sleep(due - clock.now())
        self._host_file.close()
        if self._gpu_file:
            self._gpu_file.close()

    def _guarded(self, doing: str, action: Callable[..., None], *args: object) -> None:
        try:
            action(*args)
        except Exception as error:
            self._on_fault(doing, error)

    def _sample_host(self) -> None:
        time = clock.now()
        if sample := self._tree.sample(time):
            self._host_file.write([(time, "host", sample)])

    def _sample_gpus(self, dear: bool) -> None:
        for number, device in enumerate(self._devices):
            sample = device.cheap()
            if dear:
                sample.update(device.dear(clock.now(), self._tree.pids))
            if sample:
                self._rows.append((clock.now(), f"gpu{number}", sample))

    def _flush(self) -> None:
        rows, self._rows = self._rows, []
        if self._gpu_file:
            self._gpu_file.write(rows)
