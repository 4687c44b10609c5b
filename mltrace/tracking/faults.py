"""What went wrong with a store, in words that name the next step."""

import errno
import re
from collections.abc import Iterator


class StoreError(Exception):
    """The upload cannot go on now. Nothing is lost: the run directory still has it all."""

    def __init__(self, message: str, transient: bool) -> None:
        super().__init__(message)
        self.transient = transient


class RejectedError(StoreError):
    """The store will never take this record, though it may take others."""

    def __init__(self, message: str) -> None:
        super().__init__(message, transient=False)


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


def classify(error: Exception, store: str) -> StoreError:
    text = " ".join(str(error).split())
    causes = list(_chain(error))
    names = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    full = any(getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT) for cause in causes)
    if full or "disk is full" in text or "No space left" in text:
        return StoreError("the disk is full; free some space", transient=True)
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
        return StoreError(f"the database {store} failed: {reason}", "not a database" not in text)
    if status in (400, 413) or "DataError" in names:
        return RejectedError(text[:300])
    if status == 404:
        return StoreError(f"{store} does not know the run or request: {text[:200]}", False)
    if status and status != 500:
        return StoreError(f"{store} answers with HTTP {status}", transient=True)
    return StoreError(f"{store} failed: {text[:200]}", transient=True)
