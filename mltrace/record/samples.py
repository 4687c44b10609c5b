"""Full-rate samples while a job runs: CSV, because an unclosed Parquet file is unreadable."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from mltrace.record.catalogue import Field
from mltrace.record.files import LineFile


class SampleFile(LineFile):
    """Rows of `time,device,` and the fields. An empty cell was not measured."""

    def __init__(self, path: Path, fields: Sequence[Field]) -> None:
        super().__init__(path)
        self._names = [field.name for field in fields]
        self.append(",".join(["time", "device", *self._names]) + "\n")

    def write(self, rows: Iterable[tuple[float | None, str, Mapping[str, float]]]) -> None:
        self.append(
            "".join(
                f"{'' if time is None else f'{time:.3f}'},{device},"
                f"{','.join([str(row.get(n, '')) for n in self._names])}\n"
                for time, device, row in rows
            )
        )
