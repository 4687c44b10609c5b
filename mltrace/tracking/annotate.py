"""A helper process that explains, in the run that `mlflow run` made, why no job is recorded there.

That run cannot simply be deleted, because `mlflow run` fails if it cannot set the run's status.
The arguments of `annotate` come as JSON on standard input, as the store's URI may hold a password.
"""

import json
import sys

from mltrace.tracking.faults import StoreError
from mltrace.tracking.store import Store, client_environment


def annotate(
    store: str, run_id: str, name: str, tags: dict[str, str], artifacts: dict[str, str]
) -> None:
    """Name and tag the run, and attach `artifacts`, which maps file names to their text."""
    opened = Store(store)
    if opened.adopt_project_run(run_id, tags, name):
        with opened.session() as client:
            for file_name, text in artifacts.items():
                client.log_text(run_id, text, file_name)


if __name__ == "__main__":
    try:
        with client_environment():
            annotate(**json.load(sys.stdin))
    except StoreError as error:
        sys.exit(str(error))
