"""What is meant for the job reaches it through mltrace: signals, Ctrl-Z and descriptors."""

import json
import os
import pty
import shlex
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from mltrace.process import tree
from mltrace.record.journal import read_history
from tests.helpers import OFFLINE, PYTHON, alive, child_running, free_port, wait_for

# Its forked child inherits the handlers, as a data loader's processes do.
LISTENER = """
    import os, signal, time
    role = os.environ.get("RANK", "main")
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda n, _: say(signal.Signals(n).name))
    def say(word):
        os.write(1, f"{word} {role}\\n".encode())
    child = os.fork()
    if child:
        say("ready")
    else:
        role = "loader"
    while not os.path.exists("go"):
        time.sleep(0.05)
    if child:
        os.wait()
"""
JUMPING_CLOCK = """
    import os, time
    real, later = time.monotonic, os.path.abspath("later")
    time.monotonic = lambda: real() + 1000 * os.path.exists(later)
"""


def heard(run):
    return sorted(line for line in run.log.read_text().splitlines() if line.startswith("SIG"))


def job_processes(process):
    return child_running(process, "process.keeper").children(recursive=True)


def await_stopped(processes, stopped=True):
    def reached():
        return all((one.status() == psutil.STATUS_STOPPED) == stopped for one in processes)

    wait_for(reached, "the processes to stop" if stopped else "the processes to go on")


def await_said(process, text):
    assert any(text in line.decode() for line in process.stderr)


def test_under_torchrun_user_signals_a_suspension_and_a_descriptor_reach_the_workers(ws):
    ws.write("job.py", LISTENER + "    import sys; open(sys.argv[-1], 'a').write(role + ' ')\n")
    command = f"exec {PYTHON} -m mltrace train {OFFLINE} script=job.py nproc=2 args.to=/dev/fd/9"
    process = ws.start("-c", f"{command} 9>written", program=["sh"], start_new_session=True)
    for rank in "01":
        ws.await_log(f"ready {rank}")
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        os.killpg(process.pid, number)
        for rank in "01":
            ws.await_log(f"{number.name} {rank}")

    family = [psutil.Process(process.pid), *job_processes(process)]
    assert len(family) == 6
    process.send_signal(signal.SIGTSTP)
    await_stopped(family)
    process.send_signal(signal.SIGCONT)
    await_stopped(family, False)

    ws.write("go", "")
    ws.finish(process)
    assert heard(ws.run) == ["SIGUSR1 0", "SIGUSR1 1", "SIGUSR2 0", "SIGUSR2 1"]
    assert {"0", "1"} <= set((ws.path / "written").read_text().split())
    assert ws.run.result().outcome == "ok"


def test_a_user_signal_reaches_every_parallel_point_and_spares_shells_and_helpers(ws, store):
    ws.forks_helpers = False
    ws.replay_gpus(gpus=2, idle=True, serial=os.urandom(4).hex())
    ws.write("job.py", LISTENER)
    shell = ["bash", "-c", f"trap 'echo after' EXIT; {PYTHON} job.py"]
    process = ws.start("run", "-m", "env.RANK=a,b", "parallel=true", "--", *shell)
    for point in "ab":
        ws.await_log(f"ready {point}")
    wait_for(lambda: child_running(process, "upload.sync_process"), "the sync process")
    helpers = []
    for child in psutil.Process(process.pid).children():
        # A child that records provenance may be ending just now.
        with suppress(psutil.Error):
            helpers += [child] if "-P" in child.cmdline() else []
    assert len(helpers) == 3
    for member in (*helpers, process):
        member.send_signal(signal.SIGUSR1)
    for point in "ab":
        ws.await_log(f"SIGUSR1 {point}")
    assert all(alive(helper.pid) for helper in helpers)
    ws.write("go", "")
    ws.finish(process)
    assert [heard(run) for run in ws.runs()] == [["SIGUSR1 a"], ["SIGUSR1 b"]]


@pytest.mark.parametrize(
    ("traps", "receiver"),
    [(":", "child"), ("trap : EXIT", "child"), ("trap : EXIT; trap : SIGUSR1", "shell")],
)
def test_a_shell_gets_a_user_signal_only_if_it_has_a_trap_for_it(ws, traps, receiver):
    ws.write("child.sh", "trap : USR1; echo $$; read line")
    ws.write("inner.sh", f"{traps}\necho $$\nsh child.sh\ntrue")
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(["sh", "-c", "bash inner.sh; true"], cwd=ws.path, **pipes) as root:
        pids = {name: int(root.stdout.readline()) for name in ("shell", "child")}
        found = tree.receivers(psutil.Process(root.pid), 0, signal.SIGUSR1, lambda _: False)
    assert [process.pid for process in found] == [pids[receiver]]


def test_a_job_without_a_handler_dies_and_a_signal_between_points_is_dropped(ws):
    ws.forks_helpers = False
    command = ["sh", "-c", "echo ready; exec sleep $NAP"]
    process = ws.start("run", OFFLINE, "-m", "env.NAP=300,0", "--", *command)
    ws.await_log("ready")
    first = ws.run
    # The sweep cannot get past this point while the test holds the lock.
    with first.lock("finalize"):
        process.send_signal(signal.SIGUSR2)
        finalizer = wait_for(lambda: child_running(process, "finalize.steps"), "finalizing")
        for member in (finalizer, process):
            member.send_signal(signal.SIGUSR1)
        await_said(process, "SIGUSR1 was not passed on")
    ws.finish(process, 1)
    assert first.result().exit_code == -signal.SIGUSR2
    assert [run.result().outcome for run in ws.runs()] == ["failed", "ok"]


def test_a_user_signal_before_torchrun_has_workers_is_noted(ws):
    launcher = "import os, time\nprint('ready')\nwhile not os.path.exists('go'): time.sleep(0.05)"
    ws.write("torchrun", launcher)
    process = ws.start("run", OFFLINE, "--", PYTHON, "torchrun")
    ws.await_log("ready")
    keeper = child_running(process, "process.keeper")
    reads = keeper.io_counters().read_count
    process.send_signal(signal.SIGUSR1)
    wait_for(lambda: keeper.io_counters().read_count > reads + 5, "the keeper to look for workers")
    wait_for(lambda: keeper.status() == psutil.STATUS_SLEEPING, "the keeper to finish looking")
    ws.write("go", "")
    assert "SIGUSR1 was not passed on, as the launcher had no worker" in ws.finish(process).stderr


@pytest.fixture
def shell(ws):
    """An interactive shell on a terminal of its own, and the function that types into it."""
    keyboard, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    ws.env["HISTFILE"] = os.devnull
    process = ws.start("--norc", "-i", program=["setsid", "--ctty", "bash"], **streams)
    yield process, lambda keys: os.write(keyboard, keys.encode())
    os.close(terminal)
    os.close(keyboard)


def test_ctrl_z_and_fg_in_a_shell_leave_the_pause_out_of_the_time_limit(ws, shell):
    bash, type_keys = shell
    ws.write("job.py", LISTENER)
    ws.write("site/sitecustomize.py", JUMPING_CLOCK)
    command = [PYTHON, "-m", "mltrace", "run", OFFLINE, "timeout_s=600", "--", PYTHON, "job.py"]
    type_keys(f"PYTHONPATH=site {shlex.join(command)} > said 2>&1\n")
    ws.await_log("ready")
    (mltrace,) = psutil.Process(bash.pid).children()
    family = [mltrace, *job_processes(mltrace)]
    type_keys("\x1a")
    await_stopped(family)
    ws.write("go", "")
    ws.write("later", "")
    type_keys("fg\n")
    wait_for(lambda: not alive(mltrace.pid), "mltrace to end")
    result, phases = ws.run.result(), read_history(ws.run.journal).phases
    assert result.outcome == "ok"
    assert phases["continued 0"] - phases["suspended 0"] >= 1000
    assert "The job was suspended for" in (ws.path / "said").read_text()
    assert any("was suspended" in note for note in result.notes)
    assert "mltrace.finding.suspended" in ws.run.journal.read_text()


def test_a_suspended_job_is_stopped_politely_when_mltrace_is_killed(ws):
    script = "trap 'echo cleaned; exit' TERM; echo ready; sleep 300 & wait"
    process = ws.start("run", OFFLINE, "--", "sh", "-c", script, start_new_session=True)
    ws.await_log("ready")
    family = job_processes(process)
    process.send_signal(signal.SIGTSTP)
    await_stopped(family)
    process.kill()
    ws.await_log("cleaned")
    wait_for(lambda: not any(alive(member.pid) for member in family), "the job to end")


def test_a_suspension_invalidates_a_benchmark_and_a_user_signal_is_for_the_server(ws):
    server = """
        import http.server, os, signal, sys
        signal.signal(signal.SIGUSR1, lambda *_: print("SIGUSR1"))
        open("health", "w").close()
        address = ("127.0.0.1", int(sys.argv[1]))
        http.server.HTTPServer(address, http.server.SimpleHTTPRequestHandler).serve_forever()
    """
    ws.write("server.py", server)
    ws.write("client.sh", "touch started; while [ ! -e go ]; do sleep 0.05; done")
    commands = [f"server.command={PYTHON} server.py ${{ports.http}}", "client.command=sh client.sh"]
    settings = [OFFLINE, "gpus=0", "profiler=none", f"ports.http={free_port()}"]
    process = ws.start("serve", *settings, *commands, start_new_session=True)
    wait_for((ws.path / "started").exists, "the client")
    process.send_signal(signal.SIGUSR1)
    ws.await_log("SIGUSR1")
    keepers = psutil.Process(process.pid).children()
    family = [c for k in keepers if "mltrace.process.keeper" in k.cmdline() for c in k.children()]
    assert len(family) == 2
    process.send_signal(signal.SIGTSTP)
    await_stopped([psutil.Process(process.pid), *family])
    process.send_signal(signal.SIGCONT)
    ws.write("go", "")
    ws.finish(process, 1)
    assert ws.run.result().outcome == "invalid"
    assert "suspended while its client ran" in str(ws.run.result().cause)


def test_inherited_descriptors_reach_the_job_and_a_used_pipe_is_noted(ws):
    job = """sh -c 'cat "$0" >&3; echo end >&3' <(echo fed) 3>written"""
    ws.mltrace("-c", f"{PYTHON} -m mltrace run {OFFLINE} repeats=2 -- {job}", program=["bash"])
    assert (ws.path / "written").read_text() == "fed\nend\nend\n"
    noted = [any("is a pipe" in note for note in run.result().notes) for run in ws.runs()]
    assert noted == [False, True]
    assert json.loads(ws.runs()[1].artifacts.provenance.read_text())["inputs"] == {}


def test_killed_background_processes_and_an_unwatched_gpu_are_noted(ws):
    ws.replay_gpus(errors={"driver": 9})
    ws.mltrace("run", OFFLINE, "--", "sh", "-c", "sleep 300 & sleep 300 &")
    notes = "\n".join(ws.run.result().notes)
    assert "background processes running, which mltrace killed: 2 x sleep" in notes
    assert "No GPU was watched: no working NVIDIA driver" in notes


def test_a_job_that_wants_no_gpu_and_has_no_terminal_gets_neither_note(ws):
    script = "test -t 1 || echo no terminal; true 2>/dev/null </dev/tty || echo no tty"
    ws.mltrace("run", OFFLINE, "gpus=0", "--", "bash", "-c", script)
    assert ws.run.log.read_text() == "no terminal\nno tty\n"
    assert not [note for note in ws.run.result().notes if "GPU" in note or "background" in note]
