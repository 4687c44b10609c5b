"""What one pass recorded, as check.json stores it. Its size does not grow with the model's."""

import base64
import json
from array import array
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from mltrace.features.check.precisions import FP32
from mltrace.record.files import checked, write_text

# A tensor's norm, followed by its random projections. inside/check/tensors.py makes it.
Sketch = Sequence[float]


@dataclass(frozen=True)
class Parameter:
    """A trained parameter or, in a model that has very many, several neighbouring ones."""

    name: str
    size: int
    bits: int
    weights: Sketch


@dataclass(frozen=True)
class Data:
    """What the model received in one step, over all ranks."""

    rows: int = 0
    distinct_rows: int = 0
    elements: int = 0
    # The smallest of the rows' hashes, which are a fair sample of them.
    hashes: list[int] = field(default_factory=list)
    # The calls of the model that shared the rows, over all ranks.
    calls: int = 0


@dataclass(frozen=True)
class Step:
    data: Data
    # The gradients, by their parameter's key. Without training, the model's outputs.
    tensors: dict[str, Sketch]
    updates: dict[str, Sketch]
    # Each group of the optimizers' settings, with the keys of its parameters.
    settings: list[tuple[dict[str, list[float]], list[str]]]
    # The sum of what the job called backward() on, as a mean over the ranks.
    loss: float | None
    # The limit of each clipping, with the gradient's norm before it.
    clips: list[list[float]]
    # The key of a parameter whose gradient was not reset after its last update, if there is one.
    stale: str
    # If the model drew random numbers: hashes of the generators' states.
    draws: list[int]
    # The precision whose rounding error the weights were given.
    disturbance: int | None


@dataclass(frozen=True)
class Epoch:
    rows: int
    # The distinct rows that the epoch before it did not have, and whether it repeats that one.
    new_rows: int
    repeats_order: bool


@dataclass(frozen=True)
class Later:
    """What changes the rest of the training. None was not measured."""

    # The mean learning rate that the schedulers would give in the next step, in the two after that,
    # the four after those, and so on. It is empty if they give a constant one.
    schedule: list[float] | None = None
    schedule_is_per_step: bool = False
    # How far the copies of the weights moved, as an EMA does, in arbitrary units.
    average_moved: float = 0.0
    # Those of the layers that keep running statistics.
    momentums: list[float] = field(default_factory=list)
    # As the second epoch begins: the steps so far, the learning rate, and the model's mode.
    steps_in_first_epoch: int | None = None
    next_rate: float = 0.0
    stays_in_eval: bool = False


@dataclass(frozen=True)
class Recording:
    # Why the pass recorded too little to be compared, if it did.
    problem: str = ""
    steps: list[Step] = field(default_factory=list)
    # This is empty for a job that does not train.
    parameters: dict[str, Parameter] = field(default_factory=dict)
    # The parameters of optimizers that did not step.
    unseen: list[str] = field(default_factory=list)
    epochs: list[Epoch] = field(default_factory=list)
    # The rows that the DataLoader gave for the steps, and those of an epoch. 0 is not known.
    rows_read: int = 0
    epoch_rows: int = 0
    bits: int = FP32
    seed: int = 0
    dropout: list[float] = field(default_factory=list)
    ranks: int = 1
    is_sharded: bool = False
    # The DataLoader's workers if it reads a stream, and whether they share their random numbers.
    stream_workers: int | None = None
    workers_draw_alike: bool = False
    # Whether it trains without an optimizer.
    by_hand: bool = False
    has_scaler: bool = False
    later: Later = Later()
    # Only a baseline has these: the relative errors that rounding causes in each precision, by the
    # name of what was measured, and why it does not compute the same twice, if it does not.
    noise: dict[str, dict[str, float]] = field(default_factory=dict)
    unrepeatable: str = ""

    def write(self, path: Path) -> None:
        write_text(path, json.dumps(asdict(self), default=_packed, separators=(",", ":")))

    @classmethod
    def of_json(cls, content: dict[str, Any]) -> "Recording":
        """Raises TypeError, ValueError or LookupError if the content is damaged."""

        def step(fields: dict[str, Any]) -> Step:
            sketches: dict[str, Any] = {
                kind: {key: _unpacked(text) for key, text in fields[kind].items()}
                for kind in ("tensors", "updates")
            }
            sketches["data"] = checked(Data(**fields["data"]))
            return Step(**fields | sketches)

        parameters = {
            key: checked(Parameter(**fields | {"weights": _unpacked(fields["weights"])}))
            for key, fields in content["parameters"].items()
        }
        epochs = [checked(Epoch(**fields)) for fields in content["epochs"]]
        steps = list(map(step, content["steps"]))
        later = checked(Later(**content.get("later", {})))
        return replace(
            cls(**content), steps=steps, parameters=parameters, epochs=epochs, later=later
        )


def _packed(sketch: "array[float]") -> str:
    return base64.b64encode(sketch).decode()


def _unpacked(text: str) -> Sketch:
    return array("f", base64.b64decode(text))
