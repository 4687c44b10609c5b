"""mltrace away from its checkout. Its dependencies come from the tests' own environment."""

import shutil
import subprocess
import sysconfig
import venv
import zipfile

from mltrace.formats.observer_files import ProcessReader
from tests.helpers import PYTHON, assert_landed


def test_git_installs_the_wheels_files_and_they_run_a_job(ws, store, source):
    subprocess.run([PYTHON, "-m", "build", "--wheel", "--no-isolation"], cwd=source, check=True)
    home = ws.path / "venv"
    venv.create(home, symlinks=True)
    # A plain path entry does not run the .pth files there, so the checkout stays out of reach.
    (site,) = home.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip = ["-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "-I"]
    subprocess.run([home / "bin" / "python", *pip, f"git+file://{source}"], check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        built = {name: wheel.read(name) for name in wheel.namelist() if name.startswith("mltrace/")}
    files = (path for path in site.glob("mltrace/**/*") if path.is_file() and path.suffix != ".pyc")
    assert {str(path.relative_to(site)): path.read_bytes() for path in files} == built
    shutil.rmtree(source)

    del ws.env["OMP_NUM_THREADS"]
    settings = ("bs=4", "steps=30", "profiler=timeline", "profiler.start=15")
    ws.mltrace("train", *settings, program=[home / "bin" / "mltrace"])
    stored = assert_landed(store, ws.run)
    assert stored.info.status == "FINISHED"
    # A fast CPU ends this job too soon for a step time, so the observer's own counts are checked.
    (trainer,) = (process for process in ProcessReader(ws.run.observer).read() if process.steps)
    assert (trainer.steps, trainer.faults) == (30, {})
    # Each of the model's two layers has four linear maps, and its head has one.
    assert "aten::addmm,matmul,9.0," in ws.run.artifacts.operator_table.read_text()
    assert str(site / "mltrace" / "workloads") in ws.run.artifacts.command.read_text()
