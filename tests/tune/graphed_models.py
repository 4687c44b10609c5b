"""Train small models with and without `cuda_graphs`. Print what differs, and the replays."""

import json
import random

import torch
from torch import nn

replays = []
replay = torch.cuda.CUDAGraph.replay
torch.cuda.CUDAGraph.replay = lambda graph: (replays.append(1), replay(graph))


class Net(nn.Module):
    def __init__(self, inside):
        super().__init__()
        self.inside, self.scale = inside, 1.0
        layers = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 8)
        self.layers = nn.Sequential(*layers)

    def forward(self, rows):
        return self.inside(self.layers(rows)) * self.scale


def rows(count=4):
    return torch.randn(count, 8, device="cuda")


def plain(model, _):
    (loss := model(rows()).square().mean()).backward()
    return loss


def accumulating(model, step):
    return plain(model, step) + plain(model, step)


def two_calls(model, _):
    (loss := (model(rows()) - model(rows())).square().mean()).backward()
    return loss


def evaluating(model, step):
    with torch.no_grad():
        output = model.eval()(rows())
    return plain(model.train(), step) + output.sum()


def changing_shapes(model, step):
    (loss := model(rows(3 if step % 7 == 6 else 4)).square().mean()).backward()
    return loss


def changing_attribute(model, step):
    model.scale = 1.0 if step < 15 else 0.5
    return plain(model, step)


def refused(output):
    torch.cuda.current_stream().query()
    return output


class RefusedBackward(torch.autograd.Function):
    forward = staticmethod(lambda _, output: output.clone())
    backward = staticmethod(lambda _, gradient: refused(gradient))


STEPS = (plain, accumulating, two_calls, evaluating, changing_shapes, changing_attribute)
CASES = {
    "waiting": (plain, lambda output: output * (output.sum().item() > 0 or 2)),
    "drawing": (plain, lambda output: output * random.random()),
    "refused": (plain, refused),
    "refused_backward": (plain, RefusedBackward.apply),
    **{step.__name__: (step, torch.tanh) for step in STEPS},
}


def train(step, inside, has_graphs):
    torch.manual_seed(0)
    random.seed(0)
    model = Net(inside).to("cuda")
    if not has_graphs:
        # A module with this attribute of its own gets no speed-up, but those within it would.
        for module in model.modules():
            module._compiled_call_impl = None
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    losses = []
    for number in range(30):
        losses.append(step(model, number).detach())
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([each.flatten().float() for each in (*losses, *model.state_dict().values())])


results = {}
for name, case in CASES.items():
    expected = train(*case, has_graphs=False)
    assert not replays
    error = (train(*case, has_graphs=True) - expected).abs().max().item()
    # The allocator must not think that a capture is still going on.
    torch.ones(1).pin_memory().to("cuda", non_blocking=True)
    torch.empty(1 << 30, device="cuda")
    torch.cuda.empty_cache()
    held_mib = torch.cuda.memory_reserved() >> 20
    results[name] = {"error": error, "replays": len(replays), "held_mib": held_mib}
    replays.clear()
print("results:", json.dumps(results))
