"""points.json: the results of a sweep's points, kept in the sweep's own folder.

The points' folders lie beside that one. With this file, a copy of it alone can still be compared.
"""

from dataclasses import fields
from typing import Any

from mltrace.errors import damage_warnings
from mltrace.record.files import checked, read_json, write_json
from mltrace.record.run import Run
from mltrace.record.rundir import RunDir


def write(sweep: RunDir) -> None:
    """Write the file, unless the sweep has no points."""
    local = ("artifact", "withheld", "listed_from", "folder", "mlflow_page")
    names = [field.name for field in fields(Run) if field.name not in local]
    # The sweep's comparison has already reported any damage.
    with damage_warnings():
        runs = [Run.of(point, point.result()) for point in sweep.points()]
    if runs:
        write_json(sweep.point_summaries, [{n: getattr(run, n) for n in names} for run in runs])


def _parse(content: list[dict[str, Any]]) -> list[Run]:
    return [checked(Run(**summary)) for summary in content]


def read(sweep: RunDir) -> list[Run]:
    """Return the points, without their artifacts. Older sweeps do not have the file."""
    if not sweep.point_summaries.exists():
        return []
    return read_json(sweep.point_summaries, _parse, "Copy the folders of the sweep's points too.")
