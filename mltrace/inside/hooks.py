"""Wrap the job's functions in a way that cannot harm the job.

A wrapper calls the original function unchanged, and then tells a handler about the call. A handler
that fails turns its part of the observer off. torch.compile never sees a handler.
"""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from threading import get_ident
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

from . import files, records, torch_internals

_IS_WRAPPER = "_mltrace_wrapper"
# `hide_from_dynamo` puts torch's own functions here. Dynamo is the tracer behind torch.compile.
dynamo = SimpleNamespace(is_tracing=bool, set_eval_frame=lambda callback: None)
# The functions that Dynamo is to leave alone, from the moment that the job imports it.
_uncompiled: list[Any] = []


class Call:
    """A finished call of a wrapped function."""

    __slots__ = ("args", "hides_modules", "kwargs", "result", "started")
    hides_modules: bool

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], started: float) -> None:
        self.args = args
        self.kwargs = kwargs
        self.started = started
        self.result: Any = None

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        if position < len(self.args):
            return self.args[position]
        return self.kwargs.get(name, default)


Handler = Callable[[Call], object]


def _is_from_signal_handler(error: Exception) -> bool:
    """Return whether the job raised the error itself, in a signal handler that interrupted us.

    Such a handler is recognised by its argument, which is the frame that it interrupted.
    """
    entry = error.__traceback__
    while entry and entry.tb_next:
        for value in entry.tb_next.tb_frame.f_locals.values():
            arguments = value if type(value) is tuple else (value,)
            if any(argument is entry.tb_frame for argument in arguments):
                return True
        entry = entry.tb_next
    return False


class Part:
    """A part of the observer, such as the step counter. Of nested calls, it sees the outermost."""

    def __init__(self, name: str) -> None:
        # If this is the Calls of calls.py, no module within a wrapped call counts as outermost.
        self.modules: Any = None
        # Fault records hold this id, and formats/observer.py looks for some, so it must not change.
        self.name = name
        self.is_on = True
        self.threads_inside: set[int] = set()

    def run(self, action: Callable[..., object], *args: object) -> None:
        """Call the action with torch.compile switched off, and raise none of its errors."""
        compiler = dynamo.set_eval_frame(None)
        try:
            if self.is_on:
                action(*args)
        except Exception as error:
            if _is_from_signal_handler(error):
                raise
            self.is_on = False
            with suppress(OSError):
                records.write("fault", part=self.name, error=repr(error))
        finally:
            dynamo.set_eval_frame(compiler)

    def wrap(
        self, owner: Any, name: str, handler: Handler, before: bool = False, tripwire: bool = False
    ) -> None:
        """Have the handler called after each call of `owner.name` that returns, or before each.

        With `tripwire`, a compiled call of this method sets off its object's Tripwire.
        """
        original = getattr(owner, name)
        # A mock is left alone, as it would get `self` from a function in its place.
        is_function = isinstance(original, FunctionType)
        if is_function and getattr(original, _IS_WRAPPER, None) is not original:
            wrapper = _wrapper(original, _Hook(self, handler, before, tripwire))
            setattr(wrapper, _IS_WRAPPER, wrapper)
            setattr(owner, name, wrapper)
            if not isinstance(owner, type):
                torch_internals.keep_known_to_torchscript(original, wrapper)


# The part with this name. Its hooks share it, so it sees only the outermost of their calls.
part = functools.cache(Part)


class _Hook:
    """What one wrapper does before and after the original function."""

    def __init__(self, part: Part, handler: Handler, before: bool, has_tripwire: bool) -> None:
        self.dynamo = dynamo
        self.has_tripwire = has_tripwire
        self._part = part
        self._handler = handler
        self._before = before

    def enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        """Return the new call, or None if nothing is to be done after it."""
        thread, part = get_ident(), self._part
        if thread in part.threads_inside:
            return None
        call = Call(args, kwargs, records.now())
        if self._before:
            part.run(self._handler, call)
            return None
        part.threads_inside.add(thread)
        call.hides_modules = part.modules is not None and part.modules.hide()
        return call

    def leave(self, call: Call, has_returned: bool) -> None:
        self._part.threads_inside.discard(get_ident())
        if call.hides_modules:
            self._part.modules.show()
        if has_returned:
            self._part.run(self._handler, call)

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickle as a hook that always steps aside, and that needs no observer.

        cloudpickle copies a script's own optimizer class together with its wrapped `step`.
        """
        state = {"dynamo": SimpleNamespace(is_tracing=object), "has_tripwire": False}
        return SimpleNamespace, (), state


class Tripwire:
    """Notices the calls of an object's method that Dynamo has compiled into a graph.

    No wrapper runs in such a call. But after the graph, Dynamo repeats the assignments that it saw
    while tracing. The wrapper assigns None to `token`, so Python deletes the token, which calls us.
    """

    # Dynamo would hold on to the values of a `__dict__`, and so keep the token alive.
    __slots__ = ("_handler", "_owner", "part", "token")

    def __init__(self, owner: Any, part: Part, handler: Callable[[Any], object]) -> None:
        self.part = part
        self.token: _Token | None = _Token(self)
        self._owner = weakref.ref(owner)
        self._handler = handler
        owner._mltrace_tripwire = self

    def set_off(self) -> None:
        # The token is also deleted when its owner is.
        if self.token is None:
            self.token = _Token(self)
            if get_ident() not in self.part.threads_inside:
                self._handler(self._owner())

    def __reduce__(self) -> tuple[Any, ...]:
        """Leave the observer out of a copy of the owner, with a type that torch.load accepts."""
        return OrderedDict, ()


class _Token:
    def __init__(self, tripwire: Tripwire) -> None:
        self._tripwire = tripwire

    def __del__(self) -> None:
        self._tripwire.part.run(self._tripwire.set_off)


def _wrapper(original: Callable[..., Any], hook: _Hook) -> Callable[..., Any]:
    @functools.wraps(original)
    def observed(*args: Any, **kwargs: Any) -> Any:
        if hook.dynamo.is_tracing():
            # Dynamo sees only the original's work, so the graph that it builds stays the same.
            result = original(*args, **kwargs)
            if hook.has_tripwire and hasattr(args[0], "_mltrace_tripwire"):
                args[0]._mltrace_tripwire.token = None
            return result
        call = hook.enter(args, kwargs)
        if call is None:
            return original(*args, **kwargs)
        try:
            call.result = original(*args, **kwargs)
        except BaseException:
            hook.leave(call, False)
            raise
        hook.leave(call, True)
        return call.result

    vars(observed)["__signature__"] = inspect.signature(original)
    return observed


def without_stack_level(code: CodeType) -> CodeType:
    """A warning's stack level counts no frame whose file has these words in its name."""
    return code.replace(co_filename=f"{code.co_filename} (like importlib._bootstrap)")


_wrapper.__code__ = _wrapper.__code__.replace(
    co_consts=tuple(
        without_stack_level(c) if inspect.iscode(c) else c for c in _wrapper.__code__.co_consts
    )
)


def keep_from_dynamo(*functions: Any) -> None:
    """Tell Dynamo never to compile functions that run before `Part.run` switches it off."""
    _uncompiled.extend(functions)
    while _uncompiled and dynamo.is_tracing is not bool:
        torch_internals.never_compile(_uncompiled.pop())


def hide_from_dynamo(_: object) -> None:
    dynamo.is_tracing = sys.modules["torch"].compiler.is_dynamo_compiling
    wrapper = _wrapper(len, _Hook(Part(""), id, False, False))
    hook_functions = (_Hook.enter, _Hook.leave, _Token.__del__, files.audit)
    keep_from_dynamo(wrapper, *hook_functions, Call.__init__, records.now, Part.run)
    dynamo.set_eval_frame = torch_internals.compiler_switch()
