"""Wrap the function that `step_on` names: one of an imported module, or of the script itself.

A script's function does not exist until the script has run for a while, and may then be replaced,
as by `step = jax.jit(step)`. So the script's top level is traced until the function's first call.
"""

from __future__ import annotations

import inspect
import os
import sys
from functools import reduce
from types import FunctionType, MethodType
from typing import Any

from . import hooks

_PATH = os.environ.get("MLTRACE_OBSERVER_STEP_ON", "").split(".")
_MAIN = ("__main__", "__mp_main__")
_PART = hooks.part("step_function")


class _Callable:
    """Stands in for an object that is called, such as a jitted function, with its attributes."""

    def __init__(self, original: Any, handler: hooks.Handler) -> None:
        def call(*args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs)

        call.__code__ = hooks.without_stack_level(call.__code__)
        hooks.keep_from_dynamo(call)
        self.__wrapped__, self._mltrace_call = original, call
        _PART.wrap(self, "_mltrace_call", handler)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._mltrace_call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        bind = getattr(type(self.__wrapped__), "__get__", None)
        return self if instance is None or bind is None else MethodType(self, instance)


hooks.keep_from_dynamo(_Callable.__call__)


class _Names:
    """Gives a module's globals as attributes."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


def _wrap(names: dict[str, Any], path: list[str], handler: hooks.Handler) -> None:
    owner = reduce(
        lambda outer, name: inspect.getattr_static(outer, name, None), path[:-1], _Names(names)
    )
    value = inspect.getattr_static(owner, path[-1], None)
    if isinstance(value, (staticmethod, classmethod)):
        holder = _Names({"function": value.__func__})
        _PART.wrap(holder, "function", handler)
        setattr(owner, path[-1], type(value)(vars(holder)["function"]))
    elif isinstance(value, FunctionType) and isinstance(owner, (type, _Names, type(sys))):
        _PART.wrap(owner, path[-1], handler)
    # A torch module is left in its place, as a stand-in for it could not be saved or moved.
    elif callable(value) and not (
        isinstance(value, (type, _Callable)) or hasattr(value, "_modules")
    ):
        setattr(owner, path[-1], _Callable(getattr(owner, path[-1]), handler))


def in_module(name: str, module: Any, handler: hooks.Handler) -> None:
    """Wrap the function, if it lies in this module, which the job has just imported."""
    outer = name.split(".")
    if _PATH[: len(outer)] == outer and _PATH[len(outer) :]:
        _PART.run(_wrap, vars(module), _PATH[len(outer) :], handler)


def in_script(path: list[str], handler: hooks.Handler) -> None:
    """Trace the top level of the code that is about to run, if it proves to be the script."""

    def called(call: hooks.Call) -> None:
        if sys.gettrace() is frame_begins:
            sys.settrace(None)
        handler(call)

    def line_begins(frame: Any, *_: object) -> Any:
        _PART.run(_wrap, frame.f_globals, path, called)
        return line_begins

    def frame_begins(frame: Any, *_: object) -> Any:
        is_top = frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") in _MAIN
        return line_begins if is_top else None

    hooks.keep_from_dynamo(frame_begins, line_begins)
    # A debugger or a coverage tool keeps its own tracing.
    if sys.gettrace() is None:
        sys.settrace(frame_begins)
