"""Training loops for the observer to watch: `python scenarios.py NAME...`.

Each runs in a forked process, which saves importing torch again. For each, one line of JSON gives
its name, its process id and what it returned.
"""

import collections.abc
import gc
import importlib.util
import inspect
import io
import itertools
import json
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import warnings
import weakref
from unittest import mock

import torch
from torch.utils.data import DataLoader

STEPS = 30


def model_and_optimizer(optimizer_class=torch.optim.Adam):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.1), torch.nn.Linear(4, 1))
    return model, optimizer_class(model.parameters(), lr=0.01)


def loader(batches=STEPS, size=8, **options):
    return DataLoader(torch.randn(batches * size, 4), size, shuffle=True, **options)


def train(model, optimizer, batches=None, after_step=lambda number: None, step=None):
    losses = []
    for number, batch in enumerate(batches or loader(), 1):
        loss = model(batch).square().mean()
        loss.backward()
        (step or optimizer.step)()
        optimizer.zero_grad()
        losses.append(loss.item().hex())
        after_step(number)
    return losses


def plain():
    return train(*model_and_optimizer()), torch.rand(1).item()


def workers():
    return train(*model_and_optimizer(), loader(num_workers=2))


def scheduler():
    model, optimizer = model_and_optimizer()
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    return train(model, optimizer, after_step=lambda _: schedule.step())


def gan():
    pairs = model_and_optimizer(), model_and_optimizer(torch.optim.SGD)
    for batch in loader():
        for model, optimizer in pairs:
            train(model, optimizer, [batch])


def accumulation():
    model, optimizer = model_and_optimizer()
    for number, batch in enumerate(loader(4 * STEPS), 1):
        model(batch).sum().backward()
        if number % 4 == 0:
            optimizer.step()


def overflows():
    model, optimizer = model_and_optimizer()
    scaler = torch.amp.GradScaler("cpu")
    for number, batch in enumerate(loader()):
        scaler.scale(model(batch).sum() * (float("inf") if number % 3 == 0 else 1e-3)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return int(optimizer.state[model[0].weight]["step"])


def state_dict_first():
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model, optimizer = model_and_optimizer()
    get_state_dict(model, optimizer)
    train(model, optimizer)


def subclass():
    class Clipped(torch.optim.Adam):
        def step(self):
            super().step()

    model_and_optimizer()
    return train(*model_and_optimizer(Clipped))


def closure():
    model, optimizer = model_and_optimizer(torch.optim.LBFGS)
    for _ in range(STEPS):
        optimizer.step(lambda: model(torch.ones(4)).sum())


def for_each_parameter():
    model, _ = model_and_optimizer()
    optimizers = {parameter: torch.optim.SGD([parameter], 0.01) for parameter in model.parameters()}
    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(lambda updated: optimizers[updated].step())
    for batch in loader():
        model(batch).sum().backward()


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=2)
    model, optimizer, batches = accelerator.prepare(*model_and_optimizer(), loader(2 * STEPS))
    for batch in batches:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).sum())
            optimizer.step()


def zero_redundancy():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), **ONE_RANK)
    model, _ = model_and_optimizer()
    return train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01))


ONE_RANK = {"rank": 0, "world_size": 1}


class Descent(torch.optim.Optimizer):
    """Unlike most of torch's own optimizers, this compiles without a graph break."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.sub_(parameter.grad * 0.01)


def compiled(optimizer_class, **options):
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph.forward

    model, optimizer = model_and_optimizer(optimizer_class)
    step = torch.compile(lambda: optimizer.step(), backend=backend, **options)
    model = torch.compile(model, backend=backend, fullgraph=True)
    return train(model, optimizer, step=step), graphs


def compiled_adam():
    return compiled(torch.optim.Adam)


def compiled_without_a_break():
    return compiled(Descent, fullgraph=True)


def compiled_with_the_model():
    """Dynamo follows the call of a module that has a hook, while the observer watches and rests."""
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph.forward

    model, optimizer = model_and_optimizer()
    model.register_forward_hook(lambda _, __, output: output + 1)
    forward = torch.compile(lambda batch: model(batch), backend=backend, fullgraph=True)
    calls = getattr(sys.modules.get("_mltrace_inside.calls"), "CALLS", mock.Mock())
    return train(forward, optimizer, after_step=lambda number: calls.rest(number % 2)), graphs


def transformed():
    """Do what follows a module's call with stand-ins for its tensors, and return the results."""
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4, padding_idx=0), torch.nn.Linear(4, 1))
    ids = torch.randint(9, (2, 3))
    model(ids)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        seen = [torch.jit.trace(model, ids).code, torch.fx.symbolic_trace(model).code]
        seen += [
            torch.export.export(model, (ids,)).graph_module.code,
            torch.vmap(model)(ids).tolist(),
        ]
        seen += [
            torch.jit.script(model)(ids).tolist(),
            pickle.dumps(vars(model).keys() - ()).count(b"mltrace"),
        ]
    train(*model_and_optimizer())
    return seen, sorted({str(warning.message) for warning in caught})


def pauses():
    from torch.distributed import checkpoint

    model, optimizer = model_and_optimizer()
    double = torch.compile(lambda tensor: 2 * tensor, backend="eager", dynamic=False)

    def in_background():
        thread = threading.Thread(target=torch.save, args=({}, "background.pt"))
        thread.start()
        thread.join()

    actions = {
        1: lambda: double(torch.ones(1)),
        5: lambda: torch.save(model.state_dict(), "model.pt"),
        10: lambda: model.eval().train(),
        13: torch.no_grad()(lambda: list(loader(3, size=64))),
        16: lambda: checkpoint.save(model.state_dict(), checkpoint_id="sharded"),
        19: lambda: double(torch.ones(2)),
        # None of these holds up training for a checkpoint.
        22: lambda: pickle.dumps(torch.ones(1)),
        24: lambda: torch.save(torch.ones(1), io.BytesIO()),
        26: in_background,
        STEPS: lambda: torch.save({}, "final.pt"),
    }
    train(model, optimizer, after_step=lambda number: actions.get(number, list)())


def teacher():
    """`eval()` is part of each step from the tenth on. The real validation shows no other sign."""
    model, optimizer = model_and_optimizer()

    def after_step(number):
        if number >= 10:
            model.eval().train()
        # What follows the last step may be in no span.
        if 10 <= number < STEPS:
            torch.no_grad()(model)(torch.ones(1, 4))
        if number == 20:
            list(loader(5, size=64))

    train(model, optimizer, after_step=after_step)


def in_a_thread():
    model, optimizer = model_and_optimizer()
    arguments = model, optimizer, None, lambda number: number == 20 and model.eval()
    thread = threading.Thread(target=train, args=arguments)
    thread.start()
    thread.join()


def two_loaders():
    train(*model_and_optimizer(), (x + y for x, y in zip(loader(), loader(), strict=True)))


def signal_handler():
    """The job's handler raises while the observer is looking at a batch."""

    class Batch(torch.Tensor):
        @property
        def is_nested(self):
            signal.raise_signal(signal.SIGALRM)

    def time_is_up(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, time_is_up)
    try:
        list(loader(collate_fn=lambda _: Batch()))
    except TimeoutError:
        return "raised"


def saved_attributes():
    _, optimizer = model_and_optimizer()
    torch.save({k: v for k, v in vars(optimizer).items() if k != "state"}, "attributes.pt")
    return torch.load("attributes.pt", weights_only=True)["defaults"]["lr"]


def unusual_batch():
    class Batch(torch.Tensor):
        @property
        def is_nested(self):
            raise RuntimeError("no shape")

    model, optimizer = model_and_optimizer()
    for _ in loader(collate_fn=lambda _: Batch()):
        train(model, optimizer, [torch.ones(4)])


def lazy_batches():
    class Noisy(collections.abc.Mapping):
        __init__ = __len__ = lambda *_: None

        def __getitem__(self, key):
            return torch.randn(8, 4)

        def __iter__(self):
            return iter("x")

    class NoisyDict(dict):
        def values(self):
            return [torch.randn(8, 4)]

    class NoisyArray:
        shape = property(lambda _: torch.randn(8, 4).shape)

    kinds = itertools.cycle([Noisy, NoisyDict, NoisyArray])
    batches = (torch.randn(4) for _ in loader(collate_fn=lambda _: next(kinds)()))
    return train(*model_and_optimizer(), batches)


def introspection():
    """Do what shows a wrapper, and return what was seen."""

    def model_of_a_local_class():
        model = torch.nn.Linear(4, 1)

        class Warns(torch.optim.Optimizer):
            def step(self):
                warnings.warn(f"{model}", stacklevel=3)

        Warns(model.parameters(), {}).step()
        return weakref.ref(model)

    def save(x: torch.Tensor):
        torch.save(x, "scripted.pt")

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        reference = model_of_a_local_class()
    gc.collect()
    torch.jit.script(save)(torch.ones(1))
    with mock.patch("torch.optim.Adagrad.step") as step:
        model_and_optimizer(torch.optim.Adagrad)[1].step()
    seen = [reference() is None, caught[0].filename, step.call_args == mock.call()]
    seen += [inspect.getfullargspec(torch.save).args, torch.load("scripted.pt").item()]
    seen.append(b"mltrace" in pickle.dumps(importlib.util.find_spec("safetensors.torch")))
    train(*model_and_optimizer(), loader(STEPS - 1))
    return seen


def closed_descriptors():
    model, optimizer = model_and_optimizer()
    train(model, optimizer, loader(STEPS // 2))
    paths = {n: os.path.realpath(f"/proc/self/fd/{n}") for n in range(100)}
    records = {n: path for n, path in paths.items() if path.endswith(".jsonl")}
    (number,) = (n for n, path in records.items() if f"-{os.getpid()}-" in path)
    with open("own.txt", "w+") as own:  # noqa: PTH123
        os.dup2(own.fileno(), number)
        train(model, optimizer, loader(STEPS // 2), lambda _: model.eval())
        return os.fstat(number).st_size


def pickled_optimizer():
    import cloudpickle

    return cloudpickle.dumps(model_and_optimizer(Descent)[1]).hex()


def tensorboard():
    from torch.utils.tensorboard import SummaryWriter

    training, validation = SummaryWriter("runs/train"), SummaryWriter("runs/val")
    training.add_scalar("loss", torch.tensor(0.5), 10)
    training.add_scalar("loss", 0.25, global_step=20, new_style=True)
    validation.add_scalar("loss", 0.75, 20)
    training.add_scalars("accuracy", {"top1": 0.5, "top5": 1.0}, 20)
    SummaryWriter("other/train").add_scalar("loss", 1.0, 20)
    SummaryWriter("runs/lr_0.5").add_scalar("lr", 0.5, 20)
    training.add_text("notes", "not a number", 20)
    training.close()


def wandb():
    import wandb

    with wandb.init(mode="offline"):
        wandb.log({"loss": torch.tensor(0.5), "text": "no", "eval": {"score": 3}})
        wandb.log({"rate": torch.tensor(0.125).numpy()}, commit=False)
        wandb.log({"loss": 0.25})
        wandb.log({"loss": 0.125}, step=40)


def mlflow():
    import mlflow

    mlflow.set_tracking_uri(f"sqlite:///{os.environ['DATABASE']}")
    with mlflow.start_run(experiment_id="0") as run:
        mlflow.log_metric("loss", 0.5, step=10)
        mlflow.log_metrics({"loss": 0.25, "system/cpu": 3}, step=20)
    return mlflow.get_run(run.info.run_id).data.metrics


def lightning():
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.optimizer = model_and_optimizer()

        def training_step(self, batch, _):
            self.log("doubled", torch.tensor(2.0 * self.global_step))
            return self.model(batch).sum()

        def configure_optimizers(self):
            return self.optimizer

    options = {"log_every_n_steps": 10, "accumulate_grad_batches": 2, "enable_progress_bar": False}
    Trainer(max_epochs=1, **options).fit(Module(), loader(2 * STEPS))


def run(name, loop):
    torch.manual_seed(0)
    returned = loop()
    print(json.dumps({"name": name, "pid": os.getpid(), "returned": returned}), flush=True)


def main(loops):
    torch.set_num_threads(1)
    model_and_optimizer()  # The first optimizer imports much of torch.
    for name in sys.argv[1:]:
        process = multiprocessing.get_context("fork").Process(target=run, args=(name, loops[name]))
        process.start()
        process.join()


if __name__ == "__main__":
    main(globals())
