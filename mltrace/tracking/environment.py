"""The settings that mltrace's own MLflow clients need. This module does not import MLflow.

MLflow takes these settings only from environment variables. They are applied at the entry points
of mltrace's processes, and must never reach a job or stay behind in a user's notebook.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager

# With these, MLflow talks to the store and to nobody else: no usage reports, no model catalogue.
PRIVACY_DEFAULTS = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
_CLIENT_DEFAULTS = {
    # With MLflow's own retries, one call to a dead server blocks for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


@contextmanager
def client_environment() -> Iterator[None]:
    """Apply the settings and silence MLflow's logging, until the block ends.

    A variable that the user has set wins over its default. MLflow decides on import whether to
    report usage, so the block must begin before MLflow is imported.
    """
    original = dict(os.environ)
    original_log_level = logging.root.manager.disable
    os.environ.update(PRIVACY_DEFAULTS | _CLIENT_DEFAULTS | original)
    # The user cannot override this one: asynchronous logging confirms data that is not yet stored.
    os.environ["MLFLOW_ENABLE_ASYNC_LOGGING"] = "false"
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        # This also removes the variables that MLflow itself has set.
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)
        logging.disable(original_log_level)
