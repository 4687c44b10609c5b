"""Write every GPU or host sample to a file while the job runs.

The format is CSV, because a Parquet file cannot be read unless its writer has closed it.
"""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from mltrace.record.catalogue import Field
from mltrace.record.files import LineFile


class SampleFile(LineFile):
    """A CSV file with the columns time, device and the fields. An empty cell was not measured."""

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
