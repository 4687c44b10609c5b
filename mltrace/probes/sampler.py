"""Sample a job's GPUs and processes in a thread, and write the samples to its run directory."""

import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path

import psutil

from mltrace.probes.nvml import Device, GpuReadings
from mltrace.record import clock
from mltrace.record.catalogue import GPU_FIELDS, HOST_FIELDS
from mltrace.record.rundir import RunDir
from mltrace.record.samples import MIN_POWER_SAMPLES, SampleFile

# How often to take a full sample, which adds the host and the GPU fields that are slow to read.
_FULL_SAMPLE_EVERY_S = 1.0
# The energy counter is the slowest by far, and a run's energy needs only its first and last value.
# It is also in the first few samples, which are too few to integrate the power instead.
_ENERGY_EVERY_S = 10.0
_FLUSH_EVERY_S = 0.5
# A call into a faulty driver can hang forever, and the run must still end.
_STOP_TIMEOUT_S = 5.0


def _core_seconds() -> dict[int, tuple[float, float]]:
    """Return how long each core was busy, and idle. What a hypervisor took away counts as busy."""
    seconds, tick_s = {}, 1 / os.sysconf("SC_CLK_TCK")
    with suppress(OSError, ValueError), Path("/proc/stat").open("rb") as stat:
        for name, *ticks in map(bytes.split, takewhile(lambda line: line[:3] == b"cpu", stat)):
            user, nice, system, idle, iowait, _, _, stolen = map(int, ticks[:8])
            if name[3:]:
                busy = user + nice + system + stolen
                seconds[int(name[3:])] = (busy * tick_s, (idle + iowait) * tick_s)
    return seconds


class _ProcessProbe:
    """Measures the CPU and memory use of a job's processes: the descendants of its keeper."""

    def __init__(self, keeper_pid: int) -> None:
        self._keeper = psutil.Process(keeper_pid)
        # The job's processes, by pid.
        self.members: dict[int, psutil.Process] = {}
        # All the machine's pids, the job's total CPU time, and the time, at the last sample.
        self._known_pids: set[int] = set(psutil.pids())
        self._known_pids -= {child.pid for child in psutil.Process().children(recursive=True)}
        self._cpu_s = 0.0
        self._time: float | None = None
        # mltrace and its helpers, with the CPU time of each, and the cores' times at that sample.
        self._own_s = {psutil.Process(): 0.0}
        self._core_s: dict[int, tuple[float, float]] = {}
        self._cores = os.sched_getaffinity(0)

    def _update_members(self) -> None:
        """Forget the processes that have ended, and add the job's new ones.

        The keeper adopts orphans, so a process never leaves the job, and never joins it later. Only
        new pids need a look. psutil's children() would read every process of the machine each time.
        """
        pids = set(psutil.pids())
        self.members = {pid: process for pid, process in self.members.items() if pid in pids}
        parent_of = {}
        for pid in pids - self._known_pids:
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                parent_of[process] = process.ppid()
        self._known_pids = pids
        self._own_s |= {child: 0.0 for child, parent in parent_of.items() if parent == os.getpid()}
        # A new process can be the child of another new one, so add a generation at a time.
        parents = {self._keeper.pid, *self.members}
        while parents:
            children = {child.pid: child for child in parent_of if parent_of[child] in parents}
            parents = children.keys() - self.members.keys()
            self.members |= children

    def _rest_of_cores(self) -> tuple[float, float]:
        """Return how long the job's cores were busy, but not with mltrace, and idle since last."""
        own_s, before, self._core_s = 0.0, self._core_s, _core_seconds()
        for process, before_s in list(self._own_s.items()):
            try:
                self._own_s[process] = sum(
                    process.cpu_times()[: 2 if process == self._keeper else 4]
                )
                own_s += self._own_s[process] - before_s
            except psutil.Error:
                del self._own_s[process]
        cores = self._cores & before.keys() & self._core_s.keys()
        busy_s, idle_s = (sum(self._core_s[c][n] - before[c][n] for c in cores) for n in (0, 1))
        return busy_s - own_s, idle_s

    def sample(self, time: float) -> dict[str, float]:
        """Return the host's fields. The sample is empty once the job has ended."""
        self._update_members()
        if not self.members:
            return {}
        try:
            keeper_times = self._keeper.cpu_times()
        except psutil.Error:
            return {}
        # The time of a process that has ended is in the "children" times of whoever reaped it.
        cpu_s = keeper_times.children_user + keeper_times.children_system
        rss, cores = 0, set()
        for process in self.members.values():
            with suppress(psutil.Error, OSError):
                # These four are the user and system times of the process and of its dead children.
                cpu_s += sum(process.cpu_times()[:4])
                rss += process.memory_info().rss
                cores |= os.sched_getaffinity(process.pid)
        self._cores = cores or self._cores
        busy_s, idle_s = self._rest_of_cores()
        sample = {"rss_mib": round(rss / 2**20, 1), "processes": len(self.members)} if rss else {}
        # CPU time is counted in ticks of 10 ms, which is too coarse for a shorter interval.
        if self._time is not None and time - self._time >= 0.25:
            job_s = max(cpu_s - self._cpu_s, 0)
            seconds = {"cpu_pct": job_s}
            # A sandbox may show no times for its cores.
            if busy_s > 0 or idle_s > 0:
                seconds |= {"other_cpu_pct": max(busy_s - job_s, 0), "idle_cpu_pct": max(idle_s, 0)}
            sample |= {key: round(100 * s / (time - self._time), 1) for key, s in seconds.items()}
        self._cpu_s = max(cpu_s, self._cpu_s)
        self._time = time
        return sample


class Sampler:
    """Samples from its creation until `stop`.

    An error does not end the sampling. It goes to `on_fault`, with the words for what was going on.
    """

    def __init__(
        self,
        run: RunDir,
        devices: Sequence[Device],
        keeper_pid: int,
        hz: float,
        on_fault: Callable[[str, Exception], None],
    ) -> None:
        self._devices = devices
        self._processes = _ProcessProbe(keeper_pid)
        self._period_s = 1 / hz if devices else _FULL_SAMPLE_EVERY_S
        self._on_fault = on_fault
        self._host_file = SampleFile(run.host_samples, HOST_FIELDS)
        self._gpu_file = SampleFile(run.gpu_samples, GPU_FIELDS) if devices else None
        self._unwritten: list[tuple[float, str, GpuReadings]] = []
        self._stopping = clock.Latch()
        self._thread = threading.Thread(target=self._loop, name="sampler", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Stop after one last full sample, so that the energy counter spans the whole job."""
        self._stopping.set()
        self._thread.join(_STOP_TIMEOUT_S)

    def _loop(self) -> None:
        # Without this slack, a task that is due just after a tick would be a whole period late.
        slack_s = self._period_s / 2
        next_tick = next_full = next_energy = next_flush = clock.now()
        for number in count():
            is_last = self._stopping.is_set
            time = clock.now()
            is_full = is_last or time >= next_full - slack_s
            if is_full:
                next_full = time + _FULL_SAMPLE_EVERY_S
                self._guarded("sampling the job's processes", self._sample_host)
            is_energy_due = is_last or number < MIN_POWER_SAMPLES or time >= next_energy - slack_s
            if with_energy := is_full and is_energy_due:
                next_energy = time + _ENERGY_EVERY_S
            self._guarded("sampling the GPUs", self._sample_gpus, is_full, with_energy)
            if is_last or time >= next_flush - slack_s:
                next_flush = time + _FLUSH_EVERY_S
                self._guarded("writing samples", self._flush)
            if is_last:
                break
            # Ticks that were missed are skipped, and not made up for.
            next_tick = max(next_tick + self._period_s, clock.now())
            self._stopping.sleep(next_tick - clock.now())
        self._host_file.close()
        if self._gpu_file:
            self._gpu_file.close()
        for device in self._devices:
            self._guarded("sampling the GPUs", device.close)

    def _guarded(self, activity: str, action: Callable[..., None], *args: object) -> None:
        try:
            action(*args)
        except Exception as error:
            self._on_fault(activity, error)

    def _sample_host(self) -> None:
        time = clock.now()
        sample = self._processes.sample(time)
        if sample:
            self._host_file.write([(time, "host", sample)])

    def _sample_gpus(self, is_full: bool, with_energy: bool) -> None:
        for number, device in enumerate(self._devices):
            time, sample = device.sample(is_full, self._processes.members, with_energy)
            if sample:
                self._unwritten.append((time, f"gpu{number}", sample))

    def _flush(self) -> None:
        # The list is emptied first, so that it cannot grow without limit if every write fails.
        rows, self._unwritten = self._unwritten, []
        if self._gpu_file:
            self._gpu_file.write(rows)
