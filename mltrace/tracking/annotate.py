"""A helper process that says, in the run that `mlflow run` made, why no job is recorded there.

The run cannot be deleted, because `mlflow run` fails if it cannot set the run's final status.
The request comes as JSON on standard input, as the store's address may hold a password.
"""

import json
import sys
from dataclasses import dataclass

from mltrace.tracking import project
from mltrace.tracking.faults import StoreError
from mltrace.tracking.store import Store


@dataclass(frozen=True)
class Request:
    store: str
    run_id: str
    name: str
    tags: dict[str, str]
    # The text of each artifact, by its name.
    artifacts: dict[str, str]


def annotate(request: Request) -> None:
    store = Store(request.store)
    if project.adopt(store, request.run_id, request.tags, request.name):
        with store.session() as client:
            for name, text in request.artifacts.items():
                client.log_text(request.run_id, text, name)


if __name__ == "__main__":
    try:
        annotate(Request(**json.load(sys.stdin)))
    except StoreError as error:
        sys.exit(str(error))
