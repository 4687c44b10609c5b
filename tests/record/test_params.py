"""Which params count towards a point's identity, and towards the config that is compared."""

import shutil

from mltrace.record import params
from mltrace.record.params import essential_params


def test_the_new_keys_tell_configs_apart_only_if_they_are_set():
    assert essential_params({"bs": "8", "observe": "true", "until": "null"}) == {"bs": "8"}
    changed = {"observe": "false", "until": "50"}
    assert essential_params(changed) == changed


def test_a_key_that_is_added_later_needs_only_its_default(tmp_path, monkeypatch):
    conf = shutil.copytree(params.CONF, tmp_path / "conf")
    (conf / "toy.yaml").write_text("audit: false\nspeedups: []\ntoy:\n  budget_s: 300\nbs: 8\n")
    (conf / "profiler" / "toy.yaml").write_text("depth: 3\nlevel: 1\n")
    (conf / "profiler" / "other.yaml").write_text("level: 2\n")
    monkeypatch.setattr(params, "CONF", conf)
    monkeypatch.setattr(params, "_uncounted_defaults", params._uncounted_defaults.__wrapped__)
    added = {"audit": "false", "speedups": "[]", "toy.budget_s": "300.0", "profiler.depth": "3"}
    assert essential_params(added) == {}
    # A stored hash covers bs, and a key with two defaults would make two values count as one.
    kept = {"audit": "true", "toy.budget_s": "30.0", "bs": "8", "profiler.level": "1"}
    assert essential_params(kept) == kept
