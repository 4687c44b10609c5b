"""A PostgreSQL database that mltrace opens itself, with no MLflow server in between."""

import subprocess

import pytest
import sqlalchemy
from alembic import command as alembic
from mlflow import MlflowClient
from mlflow.store.db.utils import _get_alembic_config
from mlflow.store.tracking.dbmodels.initial_models import Base

from tests.helpers import assert_landed
from tests.recorded import record_run

REVISION_OF_2_22 = "0584bdc529eb"


@pytest.fixture
def database(postgresql, request):
    """The engine of a new, empty database."""
    name = request.node.name[:60]
    with sqlalchemy.create_engine(postgresql, isolation_level="AUTOCOMMIT").connect() as server:
        server.execute(sqlalchemy.text(f"CREATE DATABASE {name}"))
    return sqlalchemy.create_engine(sqlalchemy.make_url(postgresql).set(database=name))


def tables(engine):
    return sorted(sqlalchemy.inspect(engine).get_table_names())


def test_an_older_schema_changes_only_in_an_upgrade(ws, database, command):
    uri = str(database.url)
    Base.metadata.create_all(database)
    alembic.upgrade(_get_alembic_config(uri), REVISION_OF_2_22)
    before, run = tables(database), record_run(ws.path, "one")
    for words, status in {("doctor",): 1, ("sync",): 1, ("compare", "two"): 2, ("ui",): 2}.items():
        assert "mltrace upgrade" in command(*words, "--uri", uri, status=status)
    assert tables(database) == before

    command("upgrade", "--uri", uri)
    (backup,) = ws.path.glob("*.dump")
    assert REVISION_OF_2_22 in subprocess.check_output(["pg_restore", "-f-", backup], text=True)
    command("sync", "--uri", uri)
    assert_landed(MlflowClient(uri), run)


def test_an_empty_database_is_set_up_only_by_an_upload(ws, database, command):
    uri, run = str(database.url), record_run(ws.path, "one")
    assert "will be set up" in command("doctor", "--uri", uri)
    assert tables(database) == []
    command("sync", "--uri", uri)
    assert_landed(MlflowClient(uri), run)


def test_another_programs_database_gets_no_tables(ws, database, command):
    with database.begin() as connection:
        connection.execute(sqlalchemy.text("CREATE TABLE customers (name TEXT)"))
    record_run(ws.path, "one")
    assert "not a database of MLflow's" in command("sync", "--uri", database.url, status=1)
    assert tables(database) == ["customers"]
