"""Write and read the files of GPU and host samples, without NumPy or Arrow.

Such a file is CSV, with the columns time, device and the fields. An empty cell was not measured.
It is not Parquet, because such a file cannot be read unless its writer has closed it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from mltrace.record.catalogue import Field
from mltrace.record.files import LineFile, read_lines

# Fewer samples of power than this say little about a run's energy.
MIN_POWER_SAMPLES = 10


class Sample(NamedTuple):
    time: float
    device: str
    values: dict[str, float]


class SampleFile(LineFile):
    def __init__(self, path: Path, fields: Sequence[Field]) -> None:
        super().__init__(path)
        self._names = [field.name for field in fields]
        self.append(",".join(["time", "device", *self._names]) + "\n")

    def write(self, rows: Iterable[tuple[float | None, str, Mapping[str, float]]]) -> None:
        """Append samples, each given as (time, device, values by field name)."""
        lines = []
        for time, device, values in rows:
            time_cell = "" if time is None else f"{time:.3f}"
            cells = ",".join([str(values.get(name, "")) for name in self._names])
            lines.append(f"{time_cell},{device},{cells}\n")
        self.append("".join(lines))


def read_columns(path: Path) -> list[str]:
    header, _ = next(read_lines(path), (b"", 0))
    return header.decode(errors="replace").strip().split(",")


def read_cells(path: Path, offset: int = 0) -> Iterator[tuple[list[bytes], int]]:
    """Yield each whole row that begins at `offset` or later, with the offset at which it ends."""
    # The first line is the header, or the end of the row before `offset`.
    for line, end in islice(read_lines(path, max(offset - 1, 0)), 1, None):
        yield line[:-1].split(b","), end


def read_samples(path: Path, offset: int = 0) -> Iterator[Sample]:
    """Yield the samples from `offset` on. A file that does not exist has none."""
    names = read_columns(path)[2:]
    for (time, device, *cells), _ in read_cells(path, offset):
        values = {name: float(cell) for name, cell in zip(names, cells, strict=False) if cell}
        yield Sample(float(time), device.decode(), values)
