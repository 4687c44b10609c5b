import logging
import os
from functools import partial
from unittest import mock

import pytest

from mltrace.cli import main


@pytest.fixture
def old(tmp_path):
    """The folder to import. It lies inside the workspace, as a project's results do."""
    (tmp_path / "old").mkdir()
    return tmp_path / "old"


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    """Runs mltrace in this process, and without plots: both spare seconds. Returns its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mltrace.report.plots.draw", lambda _: {})
    monkeypatch.setattr("mltrace.report.attention.figures", lambda _: {})

    def run(*args, status=0):
        # Opening a store sets MLflow's variables, and silences logging.
        with mock.patch.dict(os.environ):
            code = main(list(map(str, args)))
        logging.disable(logging.NOTSET)
        printed = "".join(capfd.readouterr())
        assert code == status, printed
        return printed

    return run


@pytest.fixture
def offline(command):
    return partial(command, "import", "--uri", "offline")
