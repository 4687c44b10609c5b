"""MLflow's UI on loopback."""

import os
import socket
import sys
from typing import NoReturn

from mltrace.errors import UsageError
from mltrace.tracking import address, schema
from mltrace.tracking.faults import classify


def _check_schema(store: str) -> None:
    """The server would migrate the database, as any other client of MLflow's does."""
    os.environ.update(address.quiet_environment())
    try:
        found = schema.inspect(store)
    except Exception as error:
        reason = classify(error, address.public(store))
        raise UsageError(f"Cannot serve the store: {reason}.") from error
    if found is not schema.Schema.CURRENT:
        raise UsageError(f"Cannot serve the store: {schema.refusal(store, found)}.")


def serve(uri: str | None, port: int) -> NoReturn:
    """Become the server."""
    store = address.readable(uri)
    if address.is_server(store):
        raise UsageError(f"The store has a UI of its own. Open {address.public(store)}.")
    if not address.is_database(store):
        raise UsageError(f"{address.public(store)} is a service with a UI of its own. Open that.")
    database = address.sqlite_path(store)
    if database and not database.exists():
        raise UsageError(f"There is no {database}. Run a job in this folder first, or pass --uri.")
    _check_schema(store)
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except (OSError, OverflowError) as error:
        raise UsageError(f"Cannot listen on port {port} ({error}). Pass --port.") from None
    print(f"Serving {address.public(store)} at http://127.0.0.1:{port}", flush=True)
    command = [sys.executable, "-P", "-m", "mlflow", "server", "--host", "127.0.0.1"]
    # By default the server is 16 processes and 2 GiB.
    command += ["--port", str(port), "--workers", "1"]
    environment = {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        **os.environ,
        **address.quiet_environment(),
        "MLFLOW_BACKEND_STORE_URI": store,
    }
    os.execve(sys.executable, command, environment)
