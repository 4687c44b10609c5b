"""What went wrong with a store, in words that name the next step."""

import errno
import re
from collections.abc import Iterator

SYNC = "mltrace sync"
# By a module's first name, where pip knows it under another.
_PACKAGES = {
    "azure": "azure-storage-blob azure-identity",
    "botocore": "boto3",
    "google": "google-cloud-storage",
    "MySQLdb": "mysqlclient",
    "psycopg2": "psycopg2-binary",
}
# By a tracking URI's scheme.
_PLUGINS = {"azureml": "azureml-mlflow", "arn": "sagemaker-mlflow"}


class StoreError(Exception):
    """The store cannot be used now. `command` uploads the rest, once the cause is removed."""

    def __init__(self, message: str, transient: bool, command: str = SYNC) -> None:
        super().__init__(message)
        self.transient = transient
        self.command = command


class RejectedError(StoreError):
    """The store will never take this record, though it may take others."""

    def __init__(self, message: str) -> None:
        super().__init__(message, transient=False)


class SchemaError(StoreError):
    """The database cannot be used without a change to its schema."""

    def __init__(self, message: str) -> None:
        super().__init__(message, transient=False)


class ReplacedError(StoreError):
    """The store has lost what was uploaded to it, so the cursors no longer describe it."""

    def __init__(self, message: str) -> None:
        super().__init__(message, transient=False, command=f"{SYNC} --again")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _status(error: BaseException) -> int | None:
    """The HTTP status, which MLflow's clients keep in one of three places."""
    if found := re.search(r"(?:error code|too many) (\d{3})\b", str(error)):
        return int(found[1])
    for cause in _chain(error):
        if status := getattr(getattr(cause, "response", None), "status_code", None):
            return int(status)
    status_of = getattr(error, "get_http_status_code", None)
    return int(status_of()) if status_of else None


def _on_this_machine(error: BaseException, store: str) -> StoreError | None:
    """Return the fault if it lies here and not with the store: a missing package, a full disk."""
    for cause in _chain(error):
        if isinstance(cause, ModuleNotFoundError) and cause.name:
            module = cause.name.partition(".")[0]
            package = _PACKAGES.get(module, module)
            return StoreError(
                f"{store} needs a package that is missing here; "
                f"install it with `pip install {package}`",
                transient=False,
            )
        if hasattr(cause, "supported_uri_schemes"):
            scheme = store.partition(":")[0]
            plugin = f"`pip install {_PLUGINS[scheme]}`" if scheme in _PLUGINS else "pip"
            return StoreError(
                f"MLflow has no plugin for the scheme '{scheme}' of {store}; install it with "
                f"{plugin}, or name another store with `{SYNC} --uri`",
                transient=False,
            )
        is_full = getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        if is_full or "disk is full" in str(cause) or "No space left" in str(cause):
            return StoreError("the disk is full; free some space", transient=True)
    return None


def of_artifact_store(error: StoreError, location: str) -> StoreError:
    """Describe a failure at a place that the client writes to itself, such as an S3 bucket."""
    cause = error.__cause__ or error
    where = f"the artifact store {location}"
    reason = f"{type(cause).__name__}: {' '.join(str(cause).split())[:200]}"
    return _on_this_machine(cause, where) or StoreError(
        f"{where} cannot be written from this machine ({reason}); check your access to it",
        transient=False,
    )


def classify(error: Exception, store: str) -> StoreError:
    local_fault = _on_this_machine(error, store)
    if local_fault:
        return local_fault
    text = " ".join(str(error).split())
    causes = list(_chain(error))
    names = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    if "SSLError" in names:
        advice = "set MLFLOW_TRACKING_SERVER_CERT_PATH if it has its own certificate"
        return StoreError(f"TLS to {store} failed; {advice}", transient=False)
    if names & {"Timeout", "TimeoutError"} and "ConnectionRefusedError" not in names:
        return StoreError(f"{store} does not answer", transient=True)
    if names & {"ConnectionError", "ChunkedEncodingError"}:
        return StoreError(f"{store} cannot be reached", transient=True)
    status = _status(error)
    if status in (401, 403) or "authentication failed" in text:
        advice = "set MLFLOW_TRACKING_USERNAME and _PASSWORD, or MLFLOW_TRACKING_TOKEN"
        return StoreError(f"{store} refused the credentials; {advice}", transient=False)
    if "OperationalError" in names or "DatabaseError" in {type(c).__name__ for c in causes}:
        reason = " ".join(str(causes[-1]).split())[:200]
        is_damaged = "not a database" in text or "malformed" in text
        advice = "; restore it from a backup, or name another store" if is_damaged else ""
        return StoreError(f"the database {store} failed: {reason}{advice}", not is_damaged)
    if status in (400, 413) or "DataError" in names:
        return RejectedError(text[:300])
    if status == 404:
        return StoreError(f"{store} does not know the run or request: {text[:200]}", False)
    if status and status != 500:
        return StoreError(f"{store} answers with HTTP {status}", transient=True)
    return StoreError(f"{store} failed: {text[:200]}", transient=True)
