"""`mltrace verify`: check a run's artifacts against the hashes taken when it ended."""

import tempfile
from pathlib import Path

from mltrace.errors import UsageError
from mltrace.record import manifest, tag_names
from mltrace.record.rundir import MANIFEST, Artifacts, RunDir
from mltrace.report.console import show
from mltrace.tracking import address, fetch
from mltrace.tracking.faults import StoreError
from mltrace.tracking.store import Store
from mltrace.upload.locate import store_for_name


def _check(artifacts: Artifacts, seal: str | None, where: str) -> int:
    if seal is None:
        raise UsageError(
            f"{where} has no hashes: it is not mltrace's, or not complete. "
            "Let it end, or run `mltrace sync`."
        )
    if artifacts.manifest.exists():
        differences = manifest.differences(artifacts)
        if manifest.digest(artifacts.manifest) != seal:
            differences[MANIFEST] = "changed"
    else:
        differences = {MANIFEST: "missing"}
    for name, how in differences.items():
        show(f"{how}: {name}")
    # People attach files of their own to a run; that alters none of ours.
    damaged = sum(how != "added" for how in differences.values())
    if damaged:
        show(f"{where}: {damaged} artifacts are not as they were recorded.")
    else:
        show(f"{where}: all {len(artifacts.files()) - len(differences)} artifacts are intact.")
    return 1 if damaged else 0


def verify(name: str, uri: str | None) -> int:
    """Check a run directory's own artifacts, or for an id those in the store."""
    if Path(name).is_dir():
        runs = RunDir.all_under(Path(name), damaged_too=True)
        if [run.path for run in runs] != [Path(name).resolve()]:
            raise UsageError(f"{name} is not a run directory. Name one of those under outputs/.")
        result = runs[0].result()
        return _check(
            runs[0].artifacts, result.tags.get(tag_names.MANIFEST_SHA256) if result else None, name
        )
    store = Store(store_for_name(name, uri and address.configured(uri)), read_only=True)
    try:
        stored = fetch.find(store, name)
        with tempfile.TemporaryDirectory() as folder:
            fetch.download(store, stored, Path(folder))
            return _check(
                Artifacts(Path(folder)), stored.tags.get(tag_names.MANIFEST_SHA256), f"Run {name}"
            )
    except StoreError as error:
        raise UsageError(f"Cannot read the run: {error}.") from error
