"""`mltrace ui`: serve MLflow's web UI for a database, to this machine only."""

import argparse
import os
import socket
import sys
from typing import NoReturn

from mltrace.commands.options import add_store_option
from mltrace.errors import UsageError
from mltrace.tracking import address, schema
from mltrace.tracking.faults import StoreError
from mltrace.tracking.store import PRIVACY_DEFAULTS, client_environment

_HOST = "127.0.0.1"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_option(parser)
    about = "default: %(default)s, which the printed links use"
    parser.add_argument("--port", type=int, default=address.UI_PORT, help=about)


def _check_store(uri: str) -> None:
    """Raise UsageError unless the store is a database that the server can open as it is."""
    if address.is_server(uri):
        raise UsageError(f"The store has a UI of its own. Open {address.public(uri)}.")
    if not address.is_database(uri):
        raise UsageError(f"{address.public(uri)} is a service with a UI of its own. Open that.")
    database = address.sqlite_path(uri)
    if database and not database.exists():
        raise UsageError(f"There is no {database}. Run a job in this folder first, or pass --uri.")
    try:
        with client_environment():
            found = schema.inspect(uri)
            if found is not schema.Schema.CURRENT:
                # The server would migrate the database, as every MLflow client does.
                raise schema.refusal(uri, found)
    except StoreError as error:
        raise UsageError(f"Cannot serve the store: {error}.") from error


def run(args: argparse.Namespace) -> NoReturn:
    """Replace this process with MLflow's server."""
    uri = address.readable(args.uri)
    _check_store(uri)
    try:
        socket.create_server((_HOST, args.port)).close()
    except (OSError, OverflowError) as error:
        raise UsageError(f"Cannot listen on port {args.port} ({error}). Pass --port.") from None
    print(f"Serving {address.public(uri)} at http://{_HOST}:{args.port}", flush=True)
    # With several workers and job execution, as by default, the server is 16 processes and 2 GiB.
    options = ["--host", _HOST, "--port", str(args.port), "--workers", "1"]
    defaults = {**PRIVACY_DEFAULTS, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    environment = {**defaults, **os.environ, "MLFLOW_BACKEND_STORE_URI": uri}
    command = [sys.executable, "-P", "-m", "mlflow", "server", *options]
    os.execve(sys.executable, command, environment)
