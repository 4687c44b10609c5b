"""List the machine's GPUs and read their state.

A "card" is a physical GPU. With MIG (Multi-Instance GPU), a card is divided into "slices".
"""

import functools
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mltrace.probes import libnvml
from mltrace.record import clock

_MIB = 1 << 20
# NVML_FI_DEV_POWER_INSTANT.
_POWER_INSTANT = 186
# The clock event reasons that count as throttling: the power cap, a hardware slowdown, software and
# hardware thermal slowdowns, and the power brake. A low clock on an idle GPU does not count.
_THROTTLED = 0x4 | 0x8 | 0x20 | 0x40 | 0x80
# Our fields by their ids in GPM (GPU Performance Monitoring), which Hopper and later GPUs have.
_GPM_METRICS = {
    2: "sm_active_pct",
    3: "sm_occupancy_pct",
    5: "tensor_active_pct",
    10: "dram_active_pct",
    20: "pcie_tx_mib_s",
    21: "pcie_rx_mib_s",
    60: "nvlink_rx_mib_s",
    61: "nvlink_tx_mib_s",
}
_GPM_MIN_INTERVAL_S = 0.1
# These errors will not go away during a run, so the call is not tried again. Any other error loses
# only one sample.
_PERMANENT_ERRORS = (
    libnvml.NVML_ERROR_NOT_SUPPORTED,
    libnvml.NVML_ERROR_NO_PERMISSION,
    libnvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    libnvml.NVML_ERROR_INVALID_ARGUMENT,
    libnvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
)

# Values by the names in `catalogue.GPU_FIELDS`. A field that could not be read is absent.
GpuReadings = dict[str, float]


@dataclass(frozen=True)
class Gpu:
    """A card or a MIG slice. A slice has the index of its card."""

    index: int
    uuid: str
    name: str
    memory_mib: int | None = None
    power_limit_w: float | None = None
    pci_bus_id: str | None = None

    @property
    def is_mig(self) -> bool:
        return self.uuid.startswith("MIG-")


@dataclass(frozen=True)
class Inventory:
    """The machine's GPUs, and the versions of its driver and of CUDA."""

    cards: tuple[Gpu, ...] = ()
    slices: tuple[Gpu, ...] = ()
    driver: str | None = None
    cuda: str | None = None
    # Why there are no cards.
    problem: str | None = None
    # The cards in MIG mode, by index. CUDA can use only their slices, of which they may have none.
    mig_cards: frozenset[int] = frozenset()
    # The ids of each slice's GPU instance and compute instance.
    instance_ids: Mapping[Gpu, tuple[int, int]] = field(default_factory=dict)


def _or_none(function: Callable[..., Any], *args: Any) -> Any:
    """Return the result of an NVML call, or None if it fails."""
    try:
        return function(*args)
    except libnvml.NVMLError:
        return None


def _describe(index: int, handle: Any) -> Gpu:
    memory = _or_none(libnvml.nvmlDeviceGetMemoryInfo, handle)
    limit_mw = _or_none(libnvml.nvmlDeviceGetEnforcedPowerLimit, handle)
    pci = _or_none(libnvml.nvmlDeviceGetPciInfo, handle)
    return Gpu(
        index,
        libnvml.nvmlDeviceGetUUID(handle),
        _or_none(libnvml.nvmlDeviceGetName, handle) or "unknown GPU",
        memory.total // _MIB if memory else None,
        limit_mw / 1000 if limit_mw else None,
        pci.busId if pci else None,
    )


@functools.cache
def inventory() -> Inventory:
    """Initialise NVML and list the GPUs. Without a driver there are none, and that is no error."""
    cards, slices, mig_cards, instance_ids = [], [], set(), {}
    try:
        libnvml.nvmlInit()
        count = libnvml.nvmlDeviceGetCount()
    except libnvml.NVMLError as error:
        return Inventory(problem=f"no working NVIDIA driver ({error})")
    for index in range(count):
        # A card that has fallen off the bus must not hide the others.
        with suppress(libnvml.NVMLError):
            handle = libnvml.nvmlDeviceGetHandleByIndex(index)
            cards.append(_describe(index, handle))
            if libnvml.nvmlDeviceGetMigMode(handle)[0]:
                mig_cards.add(index)
                for slot in range(libnvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
                    mig_handle = _or_none(libnvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot)
                    if mig_handle:
                        slices.append(_describe(index, mig_handle))
                        instance_ids[slices[-1]] = (
                            _or_none(libnvml.nvmlDeviceGetGpuInstanceId, mig_handle),
                            _or_none(libnvml.nvmlDeviceGetComputeInstanceId, mig_handle),
                        )
    # 12040 means CUDA 12.4.
    cuda = _or_none(libnvml.nvmlSystemGetCudaDriverVersion)
    return Inventory(
        cards=tuple(cards),
        slices=tuple(slices),
        driver=_or_none(libnvml.nvmlSystemGetDriverVersion),
        cuda=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
        problem=None if cards else "the NVIDIA driver shows no GPU",
        mig_cards=frozenset(mig_cards),
        instance_ids=instance_ids,
    )


class Device:
    """Reads the state of one GPU.

    Each field has a list of reader methods, with the best first. A reader that the GPU or the
    driver does not support is dropped from its list, and the next one takes over.
    """

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        # For a MIG slice these two differ. Its clocks and temperature are those of its card.
        self._handle = libnvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        self._card = libnvml.nvmlDeviceGetHandleByIndex(gpu.index)
        self._job_pids: Collection[int] = ()
        # GPM's two sample buffers, the older first, and the time of the newer.
        self._gpm_samples: list[Any] = []
        self._gpm_time: float | None = None
        self._time = 0.0
        self._fast = [[self._memory, self._memory_v1], [self._utilization]]
        self._fast += [[self._sm_clock], [self._clock_reasons]]
        self._slow = [[self._temperature], [self._memory_clock], [self._processes], [self._ecc]]
        self._counter = []
        # A card's power and activity include other people's jobs, so a slice is not given them.
        if not gpu.is_mig:
            self._fast.append([self._instant_power, self._mean_power])
            self._slow.append([self._activity])
            self._counter.append([self._energy])

    def sample(
        self, is_full: bool, job_pids: Collection[int] = (), with_energy: bool = True
    ) -> tuple[float, GpuReadings]:
        """Return the time and the fields. No wait for another thread comes between the two."""
        with libnvml.locked():
            fields = self.fast_fields()
            if is_full:
                fields |= self.slow_fields(clock.now(), job_pids, with_energy)
            return clock.now(), fields

    def fast_fields(self) -> GpuReadings:
        """Read the fields that take about 0.1 ms each."""
        return self._read(self._fast)

    def slow_fields(
        self, time: float, job_pids: Collection[int] = (), with_energy: bool = True
    ) -> GpuReadings:
        """Read the fields that are slow to read. The energy counter alone takes 3 ms.

        `time` is the current time. `job_pids` tells the job's processes from others on the GPU.
        """
        self._time = time
        self._job_pids = job_pids
        return self._read(self._slow + self._counter if with_energy else self._slow)

    def close(self) -> None:
        """Free GPM's sample buffers."""
        while self._gpm_samples:
            _or_none(libnvml.nvmlGpmSampleFree, self._gpm_samples.pop())

    @staticmethod
    def _read(fields: list[list[Callable[[], GpuReadings]]]) -> GpuReadings:
        """Read each field with its first reader that is supported."""
        sample: GpuReadings = {}
        for readers in fields:
            while readers:
                try:
                    sample.update(readers[0]())
                except libnvml.NVMLError as error:
                    if error.value in _PERMANENT_ERRORS:
                        del readers[0]
                        continue
                break
        return sample

    def _memory(self) -> GpuReadings:
        used = libnvml.nvmlDeviceGetMemoryInfo(self._handle, libnvml.nvmlMemory_v2).used
        # The two minus signs make the division round up.
        return {"memory_mib": -(-used // _MIB)}

    def _memory_v1(self) -> GpuReadings:
        # For old drivers. This counts the driver's reserve as used, as their nvidia-smi does.
        return {"memory_mib": libnvml.nvmlDeviceGetMemoryInfo(self._handle).used // _MIB}

    def _utilization(self) -> GpuReadings:
        rates = libnvml.nvmlDeviceGetUtilizationRates(self._handle)
        return {"util_pct": rates.gpu, "memory_util_pct": rates.memory}

    def _instant_power(self) -> GpuReadings:
        answer = libnvml.nvmlDeviceGetFieldValues(self._card, [_POWER_INSTANT])[0]
        if answer.nvmlReturn:
            raise libnvml.NVMLError(answer.nvmlReturn)
        return {"power_w": answer.value.uiVal / 1000}

    def _mean_power(self) -> GpuReadings:
        return {"power_w": libnvml.nvmlDeviceGetPowerUsage(self._card) / 1000}

    def _sm_clock(self) -> GpuReadings:
        return {"sm_clock_mhz": libnvml.nvmlDeviceGetClockInfo(self._card, libnvml.NVML_CLOCK_SM)}

    def _memory_clock(self) -> GpuReadings:
        mhz = libnvml.nvmlDeviceGetClockInfo(self._card, libnvml.NVML_CLOCK_MEM)
        return {"memory_clock_mhz": mhz}

    def _clock_reasons(self) -> GpuReadings:
        try:
            reasons = libnvml.nvmlDeviceGetCurrentClocksEventReasons(self._card)
        except libnvml.NVMLError as error:
            if error.value != libnvml.NVML_ERROR_FUNCTION_NOT_FOUND:
                raise
            # Older drivers have the same call under this name.
            reasons = libnvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._card)
        return {"clock_reasons": reasons, "throttled_pct": 100 if reasons & _THROTTLED else 0}

    def _energy(self) -> GpuReadings:
        return {"energy_j": libnvml.nvmlDeviceGetTotalEnergyConsumption(self._card) / 1000}

    def _temperature(self) -> GpuReadings:
        degrees = libnvml.nvmlDeviceGetTemperature(self._card, libnvml.NVML_TEMPERATURE_GPU)
        return {"temperature_c": degrees}

    def _processes(self) -> GpuReadings:
        # In a container these can be the host's pids, which match none of the job's.
        pids = [p.pid for p in libnvml.nvmlDeviceGetComputeRunningProcesses(self._handle)]
        return {"processes": len(pids), "job_processes": sum(p in self._job_pids for p in pids)}

    def _ecc(self) -> GpuReadings:
        kinds = {
            "ecc_corrected": libnvml.NVML_MEMORY_ERROR_TYPE_CORRECTED,
            "ecc_uncorrected": libnvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
        }
        return {
            name: libnvml.nvmlDeviceGetTotalEccErrors(self._card, kind, libnvml.NVML_VOLATILE_ECC)
            for name, kind in kinds.items()
        }

    def _activity(self) -> GpuReadings:
        """Read GPM's means since the previous call. The first call returns nothing."""
        if not self._gpm_samples:
            if not libnvml.nvmlGpmQueryDeviceSupport(self._card).isSupportedDevice:
                raise libnvml.NVMLError(libnvml.NVML_ERROR_NOT_SUPPORTED)
            self._gpm_samples = [libnvml.nvmlGpmSampleAlloc(), libnvml.nvmlGpmSampleAlloc()]
        previous = self._gpm_time
        if previous is not None and self._time - previous <= _GPM_MIN_INTERVAL_S:
            return {}
        libnvml.nvmlGpmSampleGet(self._card, self._gpm_samples[0])
        self._gpm_samples.reverse()
        self._gpm_time = self._time
        if previous is None:
            return {}
        query = libnvml.c_nvmlGpmMetricsGet_t()
        query.version = libnvml.NVML_GPM_METRICS_GET_VERSION
        query.numMetrics = len(_GPM_METRICS)
        query.sample1, query.sample2 = self._gpm_samples
        for slot, metric_id in enumerate(_GPM_METRICS):
            query.metrics[slot].metricId = metric_id
        libnvml.nvmlGpmMetricsGet(query)
        return {
            name: round(answer.value, 2)
            for name, answer in zip(_GPM_METRICS.values(), query.metrics, strict=False)
            if not answer.nvmlReturn and answer.value >= 0
        }
