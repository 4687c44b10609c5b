"""What differs when the store is a Databricks workspace."""

import functools

from mltrace.tracking.faults import StoreError


def workspace_url(uri: str) -> str:
    from mlflow.utils.databricks_utils import get_databricks_host_creds

    return str(get_databricks_host_creds(uri).host).rstrip("/")


@functools.cache
def _user_name(uri: str) -> str:
    from mlflow.utils.databricks_utils import get_databricks_host_creds
    from mlflow.utils.rest_utils import http_request

    answer = http_request(get_databricks_host_creds(uri), "/api/2.0/preview/scim/v2/Me", "GET")
    answer.raise_for_status()
    name = answer.json().get("userName")
    if not name:
        raise StoreError(
            f"{uri} does not say which user you are; give tracking.experiment an absolute path",
            transient=False,
        )
    return str(name)


def experiment_path(uri: str, name: str) -> str:
    """Databricks takes only absolute paths, so a plain name goes into the user's own folder."""
    return name if name.startswith("/") else f"/Users/{_user_name(uri)}/{name}"
