"""Import mltrace and its libraries once, then fork for each request of client.py."""

import gc
import importlib
import io
import marshal
import multiprocessing
import os
import pkgutil
import runpy
import select
import socket
import sys
import threading
from contextlib import suppress

import mltrace
from mltrace.tracking.store import client_environment

NEVER_IMPORTED = ("__main__", "inside", "workloads", "scripts")
LIBRARIES = (
    "matplotlib.backends.backend_svg",
    "mlflow.store.tracking.sqlalchemy_store",
    "pyarrow.parquet",
    "rich.console",
    "rich.table",
)


def import_all(package):
    for found in pkgutil.iter_modules(package.__path__):
        if found.name not in NEVER_IMPORTED:
            # A fork that needs a module which fails here imports it, and shows the error.
            with suppress(Exception):
                module = importlib.import_module(f"{package.__name__}.{found.name}")
                if found.ispkg:
                    import_all(module)


def warm_up():
    """Fill the caches that each fork would otherwise fill for itself."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.core.plugins import Plugins
    from matplotlib.figure import Figure
    from omegaconf import OmegaConf
    from sqlalchemy.orm import configure_mappers

    from mltrace.report import page

    Plugins.instance()
    OverridesParser.create().parse_overrides(["a.b=c", "+d=[1,2.5]", "e='f',${g}"])
    OmegaConf.resolve(OmegaConf.create({"a": "${oc.select:b,1}/${c}", "c": 1}))
    page._template()
    configure_mappers()
    figure = Figure()
    figure.subplots().plot([1])
    figure.savefig(io.BytesIO(), format="svg")


def preload():
    gc.disable()
    with client_environment():
        import_all(mltrace)
        for name in LIBRARIES:
            importlib.import_module(name)
    warm_up()
    gc.freeze()
    gc.enable()


def run_module(streams, argv, cwd, env):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    # multiprocessing has replaced it with /dev/null.
    sys.stdin = os.fdopen(0, closefd=False)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:1] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    if "standins/nvml" in env.get("PYTHONPATH", ""):
        importlib.reload(importlib.import_module("pynvml"))
    sys.argv = argv
    if "." in argv[0]:
        sys.modules.pop(argv[0], None)
    runpy.run_module(argv[0], run_name="__main__", alter_sys=True)


def forward_signals(client, fork):
    """Pass on the client's SIGINT and SIGTERM. If the client is killed, kill its fork."""
    with suppress(OSError):
        while number := client.recv(1):
            os.kill(fork.pid, number[0])
    fork.kill()


def serve(client):
    """Run one request, and reply with its exit status."""
    _, streams, _, _ = socket.recv_fds(client, 1, 3)
    request = marshal.load(client.makefile("rb"))
    fork = multiprocessing.get_context("fork").Process(target=run_module, args=(streams, *request))
    fork.start()
    for stream in streams:
        os.close(stream)
    threading.Thread(target=forward_signals, args=(client, fork), daemon=True).start()
    fork.join()
    client.sendall(b"%d" % fork.exitcode)


def main():
    listener = socket.socket(fileno=int(sys.argv[1]))
    # mltrace raises the priority of a starved sync process, but would see only its client.
    os.nice = lambda _: 0
    preload()
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        if os.fork() == 0:
            try:
                listener.close()
                serve(client)
            finally:
                os._exit(0)
        client.close()
        # Unlike ignoring SIGCHLD, this lets `time` count the forks' CPU time.
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


if __name__ == "__main__":
    main()
