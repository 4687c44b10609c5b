"""The table of commands."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from mltrace import cli
from mltrace.jobs.kinds import kind_named
from tests.helpers import PYTHON

HEAVY_LIBRARIES = {"hydra", "matplotlib", "mlflow", "numpy", "pandas", "pyarrow", "sqlalchemy"}


def help_of(capsys, *words):
    with pytest.raises(SystemExit, match="0"):
        cli.main([*words, "--help"])
    return capsys.readouterr().out


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_every_command_is_listed_and_has_its_own_help(capsys, name):
    assert f"\n    {name}" in help_of(capsys)
    assert help_of(capsys, name).startswith(f"usage: mltrace {name} ")


def test_a_new_command_is_one_row_and_one_module(monkeypatch, capsys):
    module = SimpleNamespace(
        add_arguments=lambda parser: parser.add_argument("status", type=int),
        run=lambda args: args.status,
    )
    monkeypatch.setitem(sys.modules, "mltrace.commands.toy", module)
    monkeypatch.setitem(cli.COMMANDS, "toy", cli.Command("commands.toy", "exit with a status"))
    assert cli.main(["toy", "7"]) == 7
    assert "exit with a status" in help_of(capsys)


def test_a_new_kind_of_job_is_listed_in_the_help(monkeypatch, capsys):
    toy = replace(kind_named("run"), name="toy", summary="run a toy")
    monkeypatch.setattr("mltrace.features.attention.job.KINDS", [toy])
    assert "run a toy" in help_of(capsys)


def test_the_list_of_commands_loads_no_heavy_library(ws):
    log = ws.mltrace("--help", program=(PYTHON, "-X", "importtime", "-m", "mltrace")).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "mltrace.cli" in imported
    assert imported & HEAVY_LIBRARIES == set()
