from functools import partial

import pytest


@pytest.fixture
def old(tmp_path):
    """The folder to import. It lies inside the workspace, as a project's results do."""
    (tmp_path / "old").mkdir()
    return tmp_path / "old"


@pytest.fixture
def offline(command):
    return partial(command, "import", "--uri", "offline")
