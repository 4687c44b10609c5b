"""Mark the calls of modules in a trace, with their names, and without a recompilation.

Dynamo guards on torch's hooks, and may guard on the functions that are replaced here. So no hook is
set, and the originals are put back for as long as any thread is in compiled code.
"""

from __future__ import annotations

import gc
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from threading import get_ident
from typing import Any

from . import torch_internals
from .models import layers_of, wrapped_by


def _children(module: Any) -> dict[str, Any]:
    named = vars(module).get("_modules") or {}
    return {name: child for name, child in named.items() if child is not None}


def _class_of(module: Any) -> str:
    """fully_shard gives a module a new class, whose name is "FSDP" and that of its own."""
    kind = type(module)
    return (kind.__bases__[-1] if kind.__bases__[0].__name__ == "FSDPModule" else kind).__name__


class ModuleMarks:
    """Marks each call from `start` until `close`, as in "nn.Module: GPT.head (Linear)"."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self.calls = 0
        # Each module by its id, with its mark. No module is kept alive.
        self._marks: dict[int, tuple[weakref.ref[Any], str]] = {}
        # The largest model that holds each module, by the module's id.
        self._roots: dict[int, weakref.ref[Any]] = {}
        self._root_classes: Counter[str] = Counter()
        self._open_calls = 0
        self._threads_in_compiled_code: set[int] = set()
        self._undo = ExitStack()
        # The owner, the name, the original and the replacement of each function that is replaced.
        self._patches: list[tuple[Any, str, Any, Any]] = []

    def start(self) -> None:
        base = self._torch.nn.Module
        if not torch_internals.watch_compiler(self._compiler_switched, self._undo):
            return
        # A model need never be called itself, as under Lightning, so all modules are looked for.
        modules = [each for each in gc.get_objects() if issubclass(type(each), base)]
        inner = {id(child) for module in modules for child in _children(module).values()}
        trees = [layers_of(module) for module in modules if id(module) not in inner]
        for layers in sorted(filter(None, trees), key=len):
            self._roots |= dict.fromkeys(map(id, layers), weakref.ref(layers[0]))
        for owner, name, original in torch_internals.module_calls(base, modules):
            marked = self._marked(original, None if owner is base else weakref.ref(owner))
            self._patches.append((owner, name, original, marked))
        self._compiler_switched(torch_internals.is_in_compiled_code())

    def _name_model_of(self, module: Any) -> None:
        """Name a model at its first call, so that one which is never called takes no name.

        A module that is part of no model belongs to its caller, and so does a slice of one.
        """
        children = _children(module).values()
        root = self._roots[id(module)]() if id(module) in self._roots else None
        # gc.freeze() hides a model.
        is_hidden = children and self._roots.keys().isdisjoint(map(id, children))
        if root is None and is_hidden and not self._open_calls:
            root = module
        if root is None or self._mark_of(root) or (self._open_calls and not _children(root)):
            return
        name = _class_of(wrapped_by(root)[-1])
        self._root_classes[name] += 1
        count = self._root_classes[name]
        self._name(root, name if count == 1 else f"{name}#{count}")

    def _name(self, outer: Any, path: str) -> None:
        """Name a module and those within it. One that is shared keeps its first name."""
        *wrappers, module = wrapped_by(outer)
        known = self._mark_of(module)
        mark = known or f"nn.Module: {path} ({_class_of(module)})"
        self._marks |= {id(each): (weakref.ref(each), mark) for each in (*wrappers, module)}
        for name, child in () if known else _children(module).items():
            self._name(child, f"{path}.{name}")

    def _mark_of(self, module: Any) -> str | None:
        reference, mark = self._marks.get(id(module), (None, None))
        return mark if reference and reference() is module else None

    def _marked(self, original: Any, bound_to: weakref.ref[Any] | None) -> Callable[..., Any]:
        is_compiling = self._torch.compiler.is_compiling
        record = partial(torch_internals.quick_record_function, self._torch)

        def marked(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            module = bound_to() if bound_to else args[0]
            if not self._mark_of(module):
                self._name_model_of(module)
            mark = self._mark_of(module)
            if not mark:
                return original(*args, **kwargs)
            self.calls += 1
            self._open_calls += 1
            try:
                with record(mark):
                    return original(*args, **kwargs)
            finally:
                self._open_calls -= 1

        if "torch._dynamo" in sys.modules:
            torch_internals.never_compile(marked)
        return marked

    def _compiler_switched(self, is_on: bool) -> None:
        threads = self._threads_in_compiled_code
        (threads.add if is_on else threads.discard)(get_ident())
        for owner, name, original, marked in self._patches:
            old, new = (marked, original) if threads else (original, marked)
            # Whatever else has replaced the function since is left in place.
            if vars(owner).get(name) is old:
                setattr(owner, name, new)

    def close(self) -> None:
        self._undo.close()
        self._compiler_switched(is_on=True)
        self._patches = []
