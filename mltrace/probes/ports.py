"""Check whether a server's ports are free, and whether the server answers."""

import errno
import socket
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from mltrace.errors import UsageError

if TYPE_CHECKING:
    from http.client import HTTPResponse

# A server that listens on all interfaces is reached through the loopback address.
_LOOPBACK = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_TIMEOUT_S = 5


def url(host: str, port: int) -> str:
    """Return the URL of a server that listens on this host and port."""
    host = _LOOPBACK.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def require_free(host: str, ports: Mapping[int, str]) -> list[str]:
    """Raise UsageError unless all the ports are free. `ports` maps each to its config key.

    Another server on one of them would pass the health check, and be measured in place of the
    job's server. Every check in Plan.checks returns a list of warnings. This one has none.
    """
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for port, key in ports.items():
        try:
            with socket.socket(family) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind((host, port))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise UsageError(
                    f"Port {port} is taken. Stop the process that uses it, or change {key}."
                ) from None
            raise UsageError(
                f"Cannot listen on {host}:{port} ({error.strerror}). Change server.host or {key}."
            ) from None
    return []


def find_free() -> int:
    """Return a port that is free at this moment."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def connection_problem(address: str) -> str | None:
    """Return why nothing accepts a connection at the URL's host and port, or None."""
    parts = urlsplit(address)
    port = parts.port or (443 if parts.scheme == "https" else 80)
    try:
        socket.create_connection((parts.hostname, port), _TIMEOUT_S).close()
    except OSError as error:
        return error.strerror or str(error)
    return None


def require_listening(address: str) -> list[str]:
    """Raise UsageError unless the server of `server.url` accepts a connection."""
    if problem := connection_problem(address):
        raise UsageError(f"Cannot reach {address} ({problem}). Start it, or correct server.url.")
    return []


@contextmanager
def _request(
    address: str, api_key: str | None, body: str | None, timeout_s: float
) -> Iterator["HTTPResponse"]:
    """Send a POST if there is a JSON body, and otherwise a GET. No proxy is used."""
    import http.client

    parts = urlsplit(address)
    path = parts._replace(scheme="", netloc="").geturl()
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    with closing(kind(parts.netloc, timeout=timeout_s)) as connection:
        if body is None:
            connection.request("GET", path, headers=headers)
        else:
            headers["Content-Type"] = "application/json"
            connection.request("POST", path, body.encode(), headers)
        yield connection.getresponse()


def read_page(address: str, api_key: str | None) -> str:
    """GET a page. Raises OSError or HTTPException if the server gives none."""
    with _request(address, api_key, None, _TIMEOUT_S) as response:
        # sglang redirects /metrics to /metrics/.
        if response.status == 307 and not address.endswith("/"):
            return read_page(f"{address}/", api_key)
        if response.status != 200:
            raise OSError(f"GET {address} gave HTTP {response.status}")
        return response.read().decode(errors="replace")


def request_problem(
    address: str, api_key: str | None = None, body: str | None = None, timeout_s: float = _TIMEOUT_S
) -> str | None:
    """Send a GET, or a POST of a JSON body. Return why it failed, or None."""
    import http.client

    try:
        with _request(address, api_key, body, timeout_s) as response:
            return None if 200 <= response.status < 300 else f"HTTP {response.status}"
    except (OSError, http.client.HTTPException) as error:
        return getattr(error, "strerror", None) or str(error)
