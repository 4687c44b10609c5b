"""Modules, phases and FLOPs, in traces that the observer's own classes record in this process."""

import copy
import json
import os
import random
import time
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest

from mltrace.features.traces import anomaly, findings, measure, modules, summary
from mltrace.features.traces.profile import Phase, Profile
from mltrace.features.traces.profiler import Window
from mltrace.features.traces.trace import read_trace
from mltrace.formats.observer import AnomalySwitch, Process, Span
from mltrace.inside import window
from mltrace.inside.trace import Trace

torch = pytest.importorskip("torch")
nn = torch.nn
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402


@pytest.fixture
def profile_of(tmp_path):
    def traced(step, steps=2):
        trace = Trace(torch, str(tmp_path / "trace.json"), shapes=True)
        try:
            for number in range(steps):
                trace.begin_step(number)
                step()
        finally:
            trace.stop(keep=True)
        return measure.profile(read_trace(tmp_path / "trace.json"))

    return traced


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(0.05)
        return gradient


class Gate(nn.Module):
    def forward(self, x):
        return SlowBackward.apply(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))

    def __call__(self, x):
        # Dynamo traces Module.__call__ for such a class, as it does for transformers' layers.
        return super().__call__(x)

    def forward(self, x):
        return x + self.mlp(x)


class Net(nn.Module):
    def __init__(self, gate=nn.Identity, call=lambda block, x: block(x)):
        super().__init__()
        self.first, self.gate, self.call = nn.Linear(8, 8), gate(), call
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        x = self.gate(self.first(x))
        for block in self.blocks:
            x = self.call(block, x)
        return x.sum()


def training_step(model):
    return lambda: model(torch.ones(4, 8)).backward()


def counted(step):
    with FlopCounterMode(display=False) as counter:
        step()
    return counter.get_total_flops()


def test_a_backward_node_belongs_to_the_module_of_its_forward_call(profile_of):
    model = Net(Gate)
    profile = profile_of(training_step(model))
    times = {time.name: time for time in modules.own_times(profile, are_summed=False)}
    assert times.keys() == dict(model.named_modules()).keys() - {"blocks"}
    assert (times["gate"].module_class, times["gate"].backward_s >= 0.05) == ("Gate", True)
    summed = {time.name: time.layers for time in modules.own_times(profile, are_summed=True)}
    assert (summed["blocks.*.mlp.0"], summed["blocks.*.mlp.2"], summed["first"]) == (2, 2, 1)
    (start_s, whole), *_ = modules.tree(profile)
    assert (start_s, whole.name) == (0, "")
    assert whole.seconds == pytest.approx(sum(time.seconds for time in times.values()))
    assert sum(profile.parts().values()) == pytest.approx(profile.step_s)
    assert Profile.of_fields(json.loads(profile.as_json())) == profile


def test_clipping_is_the_optimizers_and_a_hand_written_update_is_not_the_forward_pass(profile_of):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def reductions(update):
        def step():
            training_step(model)()
            with torch.no_grad():
                model.first.weight.grad.amax()
                update()

        places = profile_of(step).places
        return {
            place.phase for place in places if place.work_class == "reduction" and not place.module
        }

    assert reductions(lambda: None) == {Phase.OTHER}
    assert reductions(optimizer.step) == {Phase.OPTIMIZER}


def test_the_modules_of_a_second_model_start_with_its_class(profile_of):
    model, other = Net(), Block()
    profile = profile_of(lambda: model(other(torch.ones(4, 8))))
    names = set(modules.names(profile, are_summed=False).values())
    assert {"first", "blocks.1.mlp"} <= names
    assert any(name.startswith("Block") and name.endswith(".mlp.0") for name in names)
    assert profile.phases().keys() <= {Phase.FORWARD, Phase.OTHER}


def test_only_the_model_that_is_called_gives_names(profile_of):
    """Neither its copy, the backbone that it was cut from, a slice nor a stray module does."""
    backbone, stray = nn.Sequential(*(Block() for _ in range(5))), nn.ReLU()
    unused = Net(call=lambda block, x: stray(block.mlp[1:](block.mlp[:1](x))))
    model = copy.deepcopy(unused)
    model.blocks = nn.ModuleList(backbone[:2])
    profile = profile_of(training_step(model))
    layers = {f"Net.blocks.{block}.mlp.{layer}" for block in range(2) for layer in range(3)}
    assert profile.modules.keys() == {"Net", "Net.first", "Net.gate", *layers}


def test_a_sharded_module_keeps_its_class(profile_of):
    from torch.distributed.fsdp import FSDPModule

    model = Net()
    # This is what fully_shard does, which needs a process group.
    model.__class__ = type("FSDPNet", (FSDPModule, Net), {})
    assert profile_of(training_step(model)).modules["Net"] == "Net"


def test_the_gradient_of_a_gradient_belongs_to_its_module(profile_of):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.ones(4, 8, requires_grad=True)
    profile = profile_of(
        lambda: torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].sum().backward()
    )
    assert {p.module for p in profile.places if p.work_class == "matmul"} == {"Sequential.0"}


class Rows(nn.Module):
    def forward(self, x):
        return torch.stack([row / row.norm() for row in x])


@pytest.mark.parametrize(
    ("layers", "words"),
    [([Rows() for _ in range(4)], "* (Rows) seems to loop"), ([nn.GRU(8, 8)], None)],
)
def test_a_loop_is_named_over_repeated_layers_and_only_if_it_is_pythons(profile_of, layers, words):
    profile = profile_of(lambda: nn.Sequential(*layers)(torch.ones(16, 8)), steps=1)
    # Each call is to take a microsecond, whatever this machine's speed.
    places = [place._replace(seconds=1e-6 * place.calls) for place in profile.places]
    step_s = sum(place.seconds for place in places)
    found = findings.find(replace(profile, places=places, compute_s=step_s).fitted(step_s, 0))
    assert words in found["many_calls"] if words else not found


def test_flops_under_vmap_are_those_of_all_samples(profile_of):
    def loss(weight, x):
        return (x @ weight).sum()

    gradients = torch.vmap(torch.func.grad(loss))
    profile = profile_of(lambda: gradients(torch.ones(16, 8, 8), torch.ones(16, 4, 8)))
    assert profile.model_flops == 2 * 16 * 2 * 4 * 8 * 8


@pytest.mark.parametrize("how", ["model", "function", "blocks"])
def test_compiled_code_is_placed_whole_and_is_not_compiled_again(profile_of, how):
    torch.compiler.reset()
    graphs, model, original = [], Net(), nn.Module._call_impl
    options = {"backend": lambda graph, _: graphs.append(graph) or graph}
    model.first.register_forward_hook(lambda *_: None)
    run = model
    if how == "blocks":
        for block in model.blocks:
            block.compile(**options)
    else:
        run = torch.compile(model if how == "model" else lambda x: model(x), **options)
    step = training_step(run)
    step()
    count = len(graphs)
    profile = profile_of(step)
    step()
    assert (len(graphs), nn.Module._call_impl) == (count, original)
    names = {"model": {""}, "function": set(), "blocks": {"", "first", "gate", "blocks.*"}}
    assert set(modules.names(profile, are_summed=True).values()) == names[how]
    assert "is in compiled code" in summary.as_text(profile)


def test_the_flops_of_random_layers_are_those_that_torch_counts(profile_of):
    rng, calls = random.Random(0), []
    for _ in range(40):
        axes, kind = rng.randint(1, 3), rng.choice(["Conv", "ConvTranspose"])
        stride, padding, dilation = rng.randint(1, 3), rng.randint(0, 2), rng.randint(1, 2)
        layer = getattr(nn, f"{kind}{axes}d")(2, 4, 3, stride, padding, dilation=dilation)
        x = torch.ones(2, 2, *rng.choices(range(5, 9), k=axes), requires_grad=rng.random() < 0.5)
        calls.append((layer, x))
        x = torch.ones(*rng.choices(range(2, 9), k=axes), 5, requires_grad=rng.random() < 0.5)
        calls += [(nn.Linear(5, 7, bias=rng.random() < 0.5), x)]
    calls.append((lambda x: x @ x.mT, torch.ones(3, 4, 5, requires_grad=True)))

    def step():
        for layer, x in calls:
            layer(x).sum().backward()

    assert profile_of(step, steps=1).model_flops == counted(step)


def test_fused_attention_counts_in_full_and_autocast_counts_once(profile_of):
    x, weight = torch.ones(2, 3, 16, 8, requires_grad=True), torch.ones(8, 8)

    def step():
        nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True).sum().backward()
        with torch.autocast("cpu"):
            torch.addmm(weight, weight, weight)

    profile = profile_of(step)
    assert profile.model_flops == 7 * (2 * 2 * 3 * 16 * 16 * 8) + 2 * 8**3
    kinds = {(shape.cost.dtype, shape.cost.is_causal) for shape in profile.flops.shapes}
    assert kinds == {("fp32", True), ("bf16", False)}


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputed_activations_do_not_count(profile_of, reentrant):
    def call(block, x):
        return torch.mm(block(x), block.mlp[0].weight[:8]).tanh()

    model = Net(call=lambda block, x: checkpoint(call, block, x, use_reentrant=reentrant))
    profile = profile_of(training_step(model))
    assert profile.model_flops == counted(training_step(Net(call=call)))
    assert "Recomputed activations and the optimizer add" in summary.as_text(profile)


@pytest.mark.parametrize(
    ("work", "name"),
    [
        (lambda: nn.LSTM(64, 64)(torch.ones(64, 8, 64)), "rnn"),
        (lambda: torch.eye(256).to_sparse() @ torch.ones(256, 4096), "mm"),
    ],
)
def test_work_without_a_formula_withholds_the_flops(profile_of, work, name):
    profile = profile_of(lambda: (work(), torch.ones(8, 8) @ torch.ones(8, 8)))
    assert "step/flops" not in profile.work_metrics()
    assert name in summary.sentences(profile)[-1].partition("there is no formula")[2]


def test_steps_of_very_different_sizes_give_no_rate(profile_of):
    sizes = iter([8, 64])
    profile = profile_of(lambda: torch.ones(next(sizes), 8) @ torch.ones(8, 8)).fitted(1, 0)
    assert profile.work_metrics().keys() == {"step/flops"}
    assert "the steps differ" in summary.as_text(profile)


@pytest.mark.parametrize(
    ("switches", "is_found"),
    [([0], True), ([0, 2], False), ([0, 2, 7, 7.5], True), ([11], False), ([], False)],
)
def test_anomaly_mode_counts_only_in_the_timed_steps(switches, is_found):
    process = Process(spans=[Span(step, step, 0, 0, 0, 0, {}) for step in range(1, 11)])
    process.anomaly_switches = [
        AnomalySwitch(t, n % 2 == 0, "a.py:1") for n, t in enumerate(switches)
    ]
    evidence = SimpleNamespace(processes=[process], redactor=SimpleNamespace(text=str))
    assert bool(anomaly.collect(evidence).tags) == is_found


def test_a_process_that_is_forked_within_the_window_records_nothing(monkeypatch, tmp_path):
    monkeypatch.setattr(window, "SETTINGS", asdict(Window(start=2)) | {"folder": str(tmp_path)})
    opened, x = window.Window(torch), torch.ones(1)
    opened.step_ended(1)
    x.sin()
    opened.step_ended(2)
    if not (pid := os.fork()):
        try:
            x.cos()
            opened.close()
        finally:
            os._exit(0)
    os.waitpid(pid, 0)
    names = set(read_trace(tmp_path / "rank0.json").operators.names)
    opened.close()
    assert names == {"aten::sin"}


def test_a_huge_step_is_traced_alone(monkeypatch, tmp_path):
    monkeypatch.setattr("mltrace.inside.trace._HUGE_STEP_CALLS", 10)
    settings = asdict(Window(start=2)) | {"folder": str(tmp_path)}
    monkeypatch.setattr(window, "SETTINGS", settings)
    model, opened = Net(), window.Window(torch)
    for step in range(1, 9):
        model(torch.ones(4, 8))
        opened.step_ended(step)
    assert measure.profile(read_trace(tmp_path / "rank0.json")).steps == 1
