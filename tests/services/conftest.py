"""Real services, which `make test-services` needs installed. They listen on loopback only."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.helpers import PYTHON, end_tree, free_port, free_ports, listening, wait_for

PASSWORD = "a-long-Passw0rd"


@contextmanager
def running(command, folder, **options):
    with (folder / f"{Path(command[0]).name}.log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log, **options)
    try:
        yield process
    finally:
        end_tree(process)


@pytest.fixture(autouse=True)
def real_helpers(ws):
    """A fork would run outside Slurm's job."""
    ws.forks_helpers = False


@pytest.fixture(scope="module")
def home():
    """With a short path, for sockets, and open to the user that PostgreSQL runs as."""
    with tempfile.TemporaryDirectory(prefix="services-", ignore_cleanup_errors=True) as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.fixture(scope="module")
def cluster(home):
    assert shutil.which("sbatch"), "these tests need Debian's slurmctld, slurmd and munge"
    env = {**os.environ, "SLURM_CONF": str(home / "slurm.conf")}

    def slurm(*command):
        return subprocess.run(command, env=env, capture_output=True, text=True).stdout.strip()

    port = free_ports(3)
    with running([Path(__file__).with_name("slurm.sh"), home, str(port)], home):
        wait_for(lambda: listening(port + 2), "slurmd")
        wait_for(lambda: slurm("sinfo", "-h", "-o", "%D %t") == "2 idle", "Slurm's nodes")
        slurm.conf = env["SLURM_CONF"]
        yield slurm


@pytest.fixture
def slurm(ws, cluster):
    """Runs one of Slurm's commands."""
    ws.env["SLURM_CONF"] = cluster.conf
    yield cluster
    cluster("scancel", "--partition=main")
    wait_for(lambda: not cluster("squeue", "-h"), "an empty queue")


@pytest.fixture(scope="module")
def postgresql(home):
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
    assert programs, "these tests need Debian's postgresql"
    user, data, port = "postgres" if os.getuid() == 0 else None, home / "data", free_port()
    data.mkdir()
    if user:
        shutil.chown(data, user)
    create = [programs / "initdb", data, "--auth=trust", "--username=mlflow", "--no-sync", "-EUTF8"]
    subprocess.run(create, user=user, cwd=home, check=True, capture_output=True)
    where = ["-h", "127.0.0.1", "-p", str(port)]
    with running([programs / "postgres", "-D", data, *where, "-k", "", "-F"], home, user=user):
        ready = [programs / "pg_isready", "-q", *where]
        wait_for(lambda: subprocess.call(ready) == 0, "PostgreSQL")
        yield f"postgresql+psycopg2://mlflow@127.0.0.1:{port}/postgres"


@pytest.fixture(scope="module")
def team_server(home, postgresql):
    """The variables with which a client reaches it."""
    (home / "auth.ini").write_text(
        "[mlflow]\ndefault_permission = READ\ndatabase_uri = sqlite:///auth.db\n"
        f"admin_username = admin\nadmin_password = {PASSWORD}\n"
        "authorization_function = mlflow.server.auth:authenticate_request_basic_auth\n"
    )
    env = {"MLFLOW_AUTH_CONFIG_PATH": str(home / "auth.ini"), "MLFLOW_FLASK_SERVER_SECRET_KEY": "k"}
    port = free_port()
    command = [PYTHON, "-m", "mlflow", "server", "--app-name", "basic-auth", "--workers", "1"]
    command += ["--backend-store-uri", postgresql, "--artifacts-destination", str(home / "files")]
    command += ["--host", "127.0.0.1", "--port", str(port)]
    with running(command, home, env=os.environ | env):
        wait_for(lambda: listening(port), "the MLflow server")
        yield {
            "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{port}",
            "MLFLOW_TRACKING_USERNAME": "admin",
            "MLFLOW_TRACKING_PASSWORD": PASSWORD,
        }
