"""The HTML report in a real browser, on a phone and on a desktop."""

import json
import math
import re
from dataclasses import replace
from html import unescape
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote

import pytest
from playwright.sync_api import expect

from mltrace.comparison import history
from mltrace.comparison.compare import Gate, compare
from mltrace.features.attention import charts as attention
from mltrace.features.attention.table import AttentionRow, Cell, SequenceGroup
from mltrace.record.files import write_json, write_text
from mltrace.record.notes import doubt
from mltrace.record.run import NAMES, Run
from mltrace.record.stored_result import as_json
from mltrace.report import forms
from mltrace.report import history as history_forms
from mltrace.report import page as report
from tests.helpers import made_run
from tests.recorded import record_run

MODEL = "model=/mnt/shared/checkpoints/meta-llama/Llama-3.1-8B-Instruct"
# Each text of the charts: what it says, its size on the screen, its colour, and whether it is cut.
CHART_TEXTS = """[...document.querySelectorAll("svg text")].map(text => ({
    words: text.textContent,
    pixels: parseFloat(getComputedStyle(text).fontSize)
        * Math.hypot(text.getScreenCTM().a, text.getScreenCTM().b),
    color: getComputedStyle(text).fill,
    cut: text.getBoundingClientRect().right > text.closest("svg").getBoundingClientRect().right + 1,
}))"""


def with_files(run, folder, files):
    """Give a run artifacts, from their names and their texts."""
    for name, text in files.items():
        (folder / run.id / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / run.id / name).write_text(text)
    return replace(run, artifact=lambda name: folder / run.id / name if name in files else None)


def twelve_arms(folder):
    """The last arm wins, and the first of its model fails."""
    overview = json.dumps({"phases": {}, "series": {"train/loss": [[1, 2], [3, 2]]}})
    runs = []
    for number, (kind, bs) in enumerate((k, bs) for k in ("bf16", "fp8") for bs in range(1, 7)):
        outcome, tags = ("oom", {"mltrace.cause": "No memory"}) if number == 6 else ("ok", {})
        for noise in (0, 0.1, 0.2):
            speed = {"samples_per_s": 100 + 10 * number + noise}
            run = made_run(f"{MODEL}-{kind} bs={bs}", speed, outcome, tags, bs=bs)
            runs.append(with_files(run, folder, {NAMES.timeline: overview}))
    return compare([runs], 0.02)


def test_the_headline_and_the_labels_can_be_read_everywhere(tmp_path, page):
    page.set_content(report.render("sweep", twelve_arms(tmp_path)))
    winner, baseline = "model=…fp8 bs=6", "model=…bf16 bs=1"
    assert page.inner_text("h1").startswith(f"{winner} is 2.10 times as fast as {baseline} in")
    assert "model=…fp8 bs=1 (3 of 3 runs): No memory" in page.inner_text("header")
    assert "energy J" not in page.inner_text("thead")
    assert not page.locator("details table").is_visible()
    assert page.locator("[id^=bar-]").count() == 11
    assert {winner, baseline} <= set(page.locator(".legend span").all_inner_texts())
    assert page.locator("#loss-11 path").count() == 1

    cells = page.locator(".figures td:first-child").all_inner_texts()
    labels = [text.splitlines()[0] for text in cells]
    assert len(set(labels)) == 12
    backgrounds = set()
    for width, scheme in ((390, "dark"), (1280, "light")):
        page.set_viewport_size({"width": width, "height": 700})
        page.emulate_media(color_scheme=scheme)
        style = page.evaluate(
            "({color, background} = getComputedStyle(document.body), {color, background})"
        )
        backgrounds.add(style["background"])
        assert page.evaluate("document.documentElement.scrollWidth") == width
        header = page.locator("header").bounding_box()
        assert header["y"] + header["height"] < 700
        for title in ("95% interval", "verdict"):
            box = page.locator(f".winner [data-title='{title}']").bounding_box()
            assert box["x"] + box["width"] <= width
        texts = page.evaluate(CHART_TEXTS)
        assert {*labels[:-1], f"{winner} (winner)"} <= {text["words"] for text in texts}
        assert min(text["pixels"] for text in texts) >= 11
        assert {(text["color"], text["cut"]) for text in texts} == {(style["color"], False)}
    assert len(backgrounds) == 2


def test_nothing_covers_a_figure_of_a_wide_table(tmp_path, page):
    keys = ("samples_per_s", "step_time_s", "startup_s", "wall_s", "gpu/energy_j")
    runs = [made_run(f"{'long' * 7}={n}", dict.fromkeys(keys, 1000 + n)) for n in (1, 2)]
    runs = [with_files(run, tmp_path, {NAMES.log("train"): "output"}) for run in runs]
    page.set_viewport_size({"width": 800, "height": 800})
    page.set_content(report.render("t", compare([runs], 0.02)))
    expect(page.get_by_role("link", name="log", exact=True).first).to_be_in_viewport(ratio=1)
    boxes = [cell.bounding_box() for cell in page.locator(".figures tbody tr:first-child td").all()]
    assert boxes[-1]["x"] + boxes[-1]["width"] > 800
    assert all(a["x"] + a["width"] <= b["x"] + 1 for a, b in pairwise(boxes))


def test_each_arm_leads_to_its_files_and_doubts_come_first(tmp_path, page):
    runs = []
    for name in ("a #1", "b"):
        folder = record_run(tmp_path, name)
        write_text(folder.artifacts.traces / "rank0.json.gz", "")
        write_text(folder.artifacts.operator_table, "")
        write_text(folder.artifacts.log("run"), f"the output of {name}\n")
        notes = [doubt(f"Steps of {name} drift."), "A remark."]
        write_json(folder.artifacts.summary, as_json(replace(folder.result(), notes=notes)))
        runs.append(replace(Run.of(folder, None), name=name, kind="run"))
    page.set_viewport_size({"width": 1280, "height": 800})
    for shown in (runs, runs[:1]):
        path = tmp_path / "some where" / "report.html"
        write_text(path, report.render("t", compare([shown], 0.02), path.parent))
        page.goto(path.as_uri())
        assert "Steps of a #1 drift." in page.inner_text("header")
        assert "A remark." not in page.inner_text("header")
        assert "1 drift." in forms.as_markdown(compare([shown], 0.02)).partition("| arm")[0]
        for number, run in enumerate(shown):
            for kind, name in (("log", "job.log"), ("trace", ".gz"), ("tables", "operators.csv")):
                page.locator(".figures tbody tr").nth(number).get_by_text(kind).click()
                link = page.locator(":target + ul").get_by_text(name)
                expect(link).to_be_in_viewport()
                target = Path(unquote(link.evaluate("a => a.pathname")))
                assert target.is_file()
                assert target.is_relative_to(run.folder)
            expect(page.get_by_text(f"the output of {run.name}")).to_be_visible()


def test_a_failure_opens_on_its_log_and_a_history_leads_to_both_sides_of_a_change(tmp_path, page):
    log, speeds = NAMES.log("train"), [100, 101, 100, 50, 51, 50]
    page.set_viewport_size({"width": 1280, "height": 800})
    failed = made_run("job", {}, "failed", {"mltrace.cause": "KeyError"})
    failed = with_files(failed, tmp_path, {log: "early\n" + "step\n" * 20 + 'File "a.py", line 7'})
    page.set_content(report.render("t", compare([[failed]], 0.02)))
    expect(page.locator("header").get_by_text('File "a.py", line 7')).to_be_in_viewport(ratio=1)
    assert "early" not in page.inner_text("header")

    runs = [replace(made_run("job", {"samples_per_s": v}), created=n) for n, v in enumerate(speeds)]
    runs = [with_files(run, tmp_path, {log: f"night {run.created}"}) for run in runs]
    found = replace(history.of(runs, [(None, None)], 0.02), gate=Gate(0.05, ["it is slower"]))
    write_text(tmp_path / "history.html", history_forms.as_html(found))
    page.goto((tmp_path / "history.html").as_uri())
    assert "The gate of 5% failed" in page.inner_text("header")
    for row, night in enumerate((2, 3, 5)):
        page.get_by_role("link", name="log", exact=True).nth(row).click()
        expect(page.get_by_text(f"night {night}")).to_be_in_viewport()


def test_names_stay_text_in_charts():
    names = ["$a_b$ <i>", r"$\frac{$ &"]
    html = report.render("t", compare([[made_run(name, {"wall_s": 1}) for name in names]], 0.02))
    assert set(names) <= set(map(unescape, re.findall(r">([^<]+)</text>", html)))
    assert "<i>" not in html


def profile(folder, name, batches, missing=()):
    """Return an attention run whose decodes take as many microseconds as they have sequences."""
    titles = "num_tensor_parallel_workers,is_prefill,batch_size,kv_cache_size,prefill_chunk_size"
    titles += (
        ",time_stats.attn_decode.median,time_stats.attn_prefill.median,attn_decode.bandwidth_pct"
    )
    table = "".join(f"8,False,{batch},64,0,{batch / 1000},,50\n" for batch in batches)
    coverage = {"missing": [f"tp=8 decode batch={batch} kv=64" for batch in missing]}
    coverage["skipped"] = {"tp=8 decode batch=1 kv=9999": "longer than grid.max_seq_len=99"}
    files = {
        NAMES.attention / "attention.csv": f"{titles}\n{table}",
        NAMES.coverage: json.dumps(coverage),
    }
    run = made_run(name, {"attention/shapes": len(batches)}, "invalid" if missing else "ok")
    return with_files(run, folder, files)


def test_an_attention_report_has_plain_numbers_and_marks_its_gaps(tmp_path):
    html = report.render("run", compare([[profile(tmp_path, "a", [1, 8, 4096], [64])]], 0.02))
    roofline = html.partition("Distance from the measured roofline")[2]
    assert {"1", "10", "100", "1,000"} <= set(re.findall(r">([^<]+)</text>", roofline))
    assert "mathdefault" not in html
    assert "A cross on the axis marks a shape that was not measured." in html


def test_a_curve_breaks_off_at_a_shape_without_a_time_or_a_row():
    def row(batch, timings):
        return AttentionRow(
            Cell("decode", 8, (), (SequenceGroup(batch, 1, 64),)), timings, None, [], ()
        )

    rows = [row(batch, {"decode": {"ms": batch / 1000}}) for batch in (1, 4, 16)] + [row(2, {})]
    figure = attention.figures(rows, ["tp=8 decode batch=8 kv=64"])["decode"]
    curve, crosses = figure.axes[0].lines
    assert list(curve.get_ydata()) == pytest.approx([1, math.nan, 4, math.nan, 16], nan_ok=True)
    assert list(crosses.get_xdata()) == [2, 8]


def test_a_sweep_names_the_shapes_that_its_ratios_leave_out(tmp_path):
    runs = [profile(tmp_path, "a", [1, 2, 4], [8]), profile(tmp_path, "b", [1, 2], [4, 8])]
    assert compare([runs], 0.02).warnings == [
        "The changes cover only the 2 of 4 shapes that every arm measured. "
        "Not measured in a: tp=8 decode batch=8 kv=64. "
        "Not measured in b: tp=8 decode batch=4 kv=64, tp=8 decode batch=8 kv=64.",
        "The limits of the grid made every arm skip 1 of its shapes.",
    ]
