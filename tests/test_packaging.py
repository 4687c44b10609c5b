"""mltrace away from its checkout. Its dependencies come from the tests' own environment."""

import shutil
import subprocess
import sysconfig
import venv

import pytest

from tests.helpers import PYTHON, ROOT, assert_landed

SHIPPED = ("mltrace", "conf", "entrypoints")
PROJECT = ("pyproject.toml", "README.md", "MLproject", "python_env.yaml")


@pytest.fixture
def source(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    for name in SHIPPED:
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in PROJECT:
        shutil.copy(ROOT / name, copy)
    return copy


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed(ws, store, source, origin):
    if origin == "wheel":
        subprocess.run([PYTHON, "-m", "build", "--wheel", "--no-isolation"], cwd=source, check=True)
        (requirement,) = source.glob("dist/*.whl")
    else:
        commit = "git -c user.name=test -c user.email=test@example.com commit -qm x"
        subprocess.run(f"git init -q && git add . && {commit}", shell=True, cwd=source, check=True)
        requirement = f"git+file://{source}"
    home = ws.path / "venv"
    venv.create(home, symlinks=True)
    # A plain path entry does not run the .pth files there, so the checkout stays out of reach.
    (site,) = home.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip = ["-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "-I"]
    subprocess.run([home / "bin" / "python", *pip, requirement], check=True)
    shutil.rmtree(source)

    ws.mltrace("train", "-m", "bs=16,32", "steps=10", program=[home / "bin" / "mltrace"])
    assert [assert_landed(store, run).info.status for run in ws.runs()] == ["FINISHED"] * 2
    assert str(site / "mltrace" / "workloads") in ws.runs()[0].artifacts.command.read_text()


def test_the_mlproject_passes_its_overrides_on(ws, store, source):
    ws.env["PATH"] = f"{sysconfig.get_path('scripts')}:{ws.env['PATH']}"
    ws.env["MLFLOW_TRACKING_URI"] = store.tracking_uri
    overrides = "overrides=-m bs=3,4 dry_run=true name='a b'"
    run = ["run", source, "-e", "train", "--env-manager", "local", "-P", overrides]
    output = ws.mltrace(*run, program=[PYTHON, "-m", "mlflow"]).stdout
    assert "# a b bs=4" in output
    assert "--batch_size 4" in output
