"""Remember the port on which `mltrace ui` serves a database, so that printed links can name it.

The port is kept in the user's state folder, because it belongs to this machine and not to the
project or the store.
"""

import hashlib
import json
import os
import socket
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from mltrace.record.files import checked, write_json

HOST = "127.0.0.1"
DEFAULT_PORT = 5000


@dataclass(frozen=True)
class Server:
    """Where a store's UI was last served, and by which process."""

    port: int = DEFAULT_PORT
    pid: int | None = None

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"


def _path(store: str) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    # Several machines may share one home folder.
    key = hashlib.sha256(os.fsencode(f"{socket.gethostname()} {store}")).hexdigest()[:16]
    return state / "mltrace" / f"ui-{key}.json"


def last_of(store: str) -> Server:
    """Return the last server of a store, or the default. `store` is its URI without a password."""
    try:
        return checked(Server(**json.loads(_path(store).read_bytes())))
    except (OSError, ValueError, TypeError, RuntimeError):
        return Server()


def remember(store: str, server: Server) -> None:
    """Record a store's server. Without a home folder to write to, links keep the default port."""
    with suppress(OSError, RuntimeError):
        write_json(_path(store), asdict(server))
