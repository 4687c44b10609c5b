"""Add up the work that a process's outermost modules and DataLoaders are given.

Everything here is a running total, of which each span records the increase.
features/training/work.py decides what the totals say about samples and tokens.
"""

from __future__ import annotations

import weakref
from collections import Counter
from typing import Any

from .gc_clock import GcClock
from .loaders import Loaders
from .models import Model
from .padding import PaddingCounter
from .tally import Tally

# A span records this many models at most. A loop over a model's layers has more.
_MAX_MODELS = 8

# The totals of each model by its id, and those of the process under "".
Totals = dict[str, Counter[str]]


class Work:
    def __init__(self, torch: Any, loaders: Loaders) -> None:
        self._torch = torch
        self._loaders = loaders
        self.backwards = self.handovers = self.inferences = 0
        self.padding = PaddingCounter(torch)
        self._gc_clock = GcClock()
        # Each living module with its tallies, without gradients and with them, by the module's id.
        self._modules: dict[int, tuple[weakref.ref[Any], Tally, Tally]] = {}
        self.called: dict[str, Tally] = {}

    def tally(self, module: Any, has_gradients: bool) -> Tally:
        known = self._modules.get(id(module))
        if known is None or known[0]() is not module:
            model = Model(self._torch, module)
            known = (
                weakref.ref(module),
                Tally(self._torch, model, False),
                Tally(self._torch, model, True),
            )
            self._forget_deleted()
            self._modules[id(module)] = known
        return known[2] if has_gradients else known[1]

    def _forget_deleted(self) -> None:
        """A job may make a new module in every step."""
        for key, (module, *tallies) in list(self._modules.items()):
            if module() is None:
                del self._modules[key]
                for tally in tallies:
                    self.called.pop(tally.id, None)

    def gpu(self) -> Any:
        """Return the GPU of the busiest model, or else the current one if it holds a tensor."""
        if self.called:
            on_gpu = (tally for tally in self.called.values() if tally.model.gpu is not None)
            busiest = max(on_gpu, key=lambda tally: tally.weight, default=None)
            return busiest.model.gpu if busiest else None
        cuda = self._torch.cuda
        return cuda.current_device() if cuda.memory_allocated() else None

    @property
    def modules(self) -> list[Any]:
        return [module for known in self._modules.values() if (module := known[0]()) is not None]

    def totals(self) -> Totals:
        names = ("batches", "samples", "unsized_batches", "rows", "elements", "wait_s")
        own = Counter({name: getattr(self._loaders, name) for name in names})
        seconds: Any = self._gc_clock.seconds()
        own.update(backwards=self.backwards, handovers=self.handovers, gc_s=seconds)
        own.update(inferences=self.inferences)
        return {"": own} | {name: tally.totals() for name, tally in self.called.items()}

    def increase(self, before: Totals, now: Totals) -> dict[str, Any]:
        """Return the fields of a span's record."""
        added = {name: totals - before.get(name, Counter()) for name, totals in now.items()}
        own = added.pop("")
        models = {}
        called = (self.called[name] for name, totals in added.items() if totals)
        for tally in sorted(called, key=lambda one: (not one.model.is_embedding, -one.weight))[
            :_MAX_MODELS
        ]:
            model = tally.model
            constants = {"parameters": model.parameters, "has_gradients": tally.has_gradients}
            models[tally.id] = {
                **added[tally.id],
                **constants,
                "is_embedding": model.is_embedding,
                "is_frozen": model.is_frozen,
            }
        samples = own.pop("samples", 0)
        return {
            "batches": own.pop("batches", 0),
            "samples": None if own.pop("unsized_batches", 0) else samples,
            "wait_s": own.pop("wait_s", 0.0),
            "work": {"gc_s": 0.0, **own},
            "models": models,
        }
