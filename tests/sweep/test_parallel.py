"""`parallel=true`, on eight replayed GPUs."""

import json
import os
import pty
import secrets
import signal
from collections import Counter
from contextlib import suppress
from itertools import combinations

import pytest

from mltrace.record.journal import read_history
from tests.helpers import OFFLINE, PYTHON, free_ports, wait_for

# Goes on only once that many points have been running at the same time.
JOB = """
    import os, pathlib, sys, time
    print("gpus", os.environ["CUDA_VISIBLE_DEVICES"], "port", os.environ["MASTER_PORT"])
    print("first frame\\rlast frame")
    print("[train] step=3 loss=2.5")
    pathlib.Path(f"began.{os.getpid()}").touch()
    while len(list(pathlib.Path().glob("began.*"))) < int(sys.argv[1]):
        time.sleep(0.05)
"""


def sweep(ws, *settings, together):
    ws.write("job.py", JOB)
    return ("run", OFFLINE, "parallel=true", "-m", *settings, "--", PYTHON, "job.py", together)


def own_gpus(ws, **options):
    ws.replay_gpus(idle=True, serial=secrets.token_hex(4), **options)


def cards(run):
    return [gpu["index"] for gpu in json.loads(run.artifacts.snapshots.read_text())["gpus"]]


def test_points_get_free_gpus_of_their_own_and_repeats_rotate(ws):
    own_gpus(ws, gpus=8, busy=[2, 5])
    done = ws.mltrace(*sweep(ws, "env.ARM=a,b,c", "gpus=2", "repeats=2", together=3))
    assert "Left alone, as they are busy: GPU 2" in done.stderr
    runs, uses, spans = ws.runs(), Counter(), {}
    for run in runs:
        own, words = cards(run), run.log.read_text().split()
        assert words[1] == ",".join(map(str, own))
        assert f"[{run.header.name} on GPU {words[1]}] last frame\n" in done.stdout
        # A replayed card is known by its memory.
        idle = run.result().metrics["gpu/peak_memory_mib"] - 10 * max(own)
        uses.update((run.header.name, card, idle) for card in own)
        history = read_history(run.journal)
        spans[run] = (history.started.time, history.ended.time, {*own, words[3]})
    assert "first frame" not in done.stdout
    assert len(uses) == 12
    assert {card for _, card, _ in uses} == {0, 1, 3, 4, 6, 7}
    assert len({idle for _, _, idle in uses}) == 1
    for one, other in combinations(spans.values(), 2):
        assert one[1] < other[0] or other[1] < one[0] or not one[2] & other[2]
    (own,) = ws.runs(sweeps=True)
    arms = json.loads(own.artifacts.comparison.with_suffix(".json").read_text())["arms"]
    assert [arm["runs"] for arm in arms] == [2, 2, 2]


def test_servers_get_ports_of_their_own(ws):
    own_gpus(ws, gpus=8)
    first = free_ports(11)
    server = f"server.command={PYTHON} -m http.server ${{ports.http}} --bind 127.0.0.1"
    settings = (f"ports.http={first}", "server.health=/", "client.command=echo ${ports.http}")
    ws.mltrace("serve", OFFLINE, server, *settings, "parallel=true", "-m", "env.ARM=a,b")
    seen = [(cards(run), int(run.client_log.read_text())) for run in ws.runs()]
    assert seen == [([0], first), ([1], first + 10)]


def test_a_terminal_shows_the_progress_and_ctrl_c_stops_all(ws):
    own_gpus(ws, gpus=2)
    ws.env["TERM"] = "xterm"
    ours, theirs = pty.openpty()
    process = ws.start(
        *sweep(ws, "env.ARM=a,b,c", "steps=9", together=9), stdout=theirs, stderr=theirs
    )
    os.close(theirs)
    os.set_blocking(ours, False)
    screen = bytearray()

    def shows(text, times=1):
        with suppress(OSError):
            screen.extend(os.read(ours, 1 << 16))
        return screen.rpartition(b"running")[2].count(text) >= times

    wait_for(lambda: shows(b"3/9", 2) and shows(b"0 of 3 points done"), "both points' progress")
    process.send_signal(signal.SIGINT)
    wait_for(lambda: shows(b"1 of the points did not start"), "the end")
    wait_for(lambda: shows(b"mltrace sync"), "the table")
    ws.finish(process, 130)
    assert [run.result().outcome for run in ws.runs()] == ["interrupted"] * 2


@pytest.mark.parametrize("verbose", [False, True])
def test_a_terminal_shows_only_the_end_of_a_failed_log_unless_it_is_verbose(ws, verbose):
    ws.env["TERM"] = "xterm"
    ours, theirs = pty.openpty()
    job = ("--", "sh", "-c", 'seq -f "line$0-%g." 40; exit $0', "${vars.status}")
    settings = ("-m", OFFLINE, "gpus=0", "vars.status=0,3,3", f"verbose={verbose}")
    process = ws.start("run", *settings, *job, stdout=theirs, stderr=theirs)
    os.close(theirs)
    screen = bytearray()
    with suppress(OSError):
        while data := os.read(ours, 1 << 16):
            screen += data
    ws.finish(process, 1)
    assert screen.count(b"| line3-39.") == (not verbose)
    assert (b"line0-39." in screen, b"line3-1." in screen) == (verbose, verbose)
    assert (b"vars.status=0: ok, wall time" in screen) != verbose
    assert (f"mltrace logs {ws.runs()[1].header.id}".encode() in screen) != verbose


def test_what_cannot_be_shared_out_is_refused(ws):
    own_gpus(ws, gpus=2, busy=[1])
    for setting, message in (("gpus=2", "these are busy: GPU 1"), ("gpus=[0]", "is the count")):
        assert message in ws.mltrace(*sweep(ws, setting, together=1), status=2).stderr
    assert not ws.runs()


def test_another_sweep_keeps_off_a_gpu_that_is_not_in_use_yet_and_resuming_rotates(ws):
    own_gpus(ws, gpus=3)
    first = ws.fork(*sweep(ws, "env.ARM=a", together=2))
    ws.await_log("gpus 0")
    assert "another mltrace has it" in ws.mltrace(*sweep(ws, "env.ARM=b", together=2)).stderr
    ws.finish(first)
    ws.mltrace(*sweep(ws, "env.ARM=a", "repeats=2", "resume=true", together=2))
    assert [(run.header.params["env.ARM"], *cards(run)) for run in ws.runs()] == [
        ("a", 0),
        ("a", 1),
        ("b", 1),
    ]
