"""See each call of an outermost module, at no cost for the calls within it.

Between such calls, `Module.__call__` runs the code of `_watched`. During one, it has torch's own
code again. The function stays the same object, and no module gets a hook or an attribute, so
nothing changes for torch.compile, for pickling or for a copy of a model.
"""

from __future__ import annotations

from collections.abc import Callable
from threading import get_ident
from types import FunctionType
from typing import Any

from . import hooks, torch_internals
from .hooks import Call

# A module from torch.jit.trace keeps its layers in this attribute.
_TRACED = "_actual_script_module"
# The code of `_watched` finds this name among the globals of torch's own file.
_mltrace_calls: Any = None


def _watched(self: Any, *args: Any, **kwargs: Any) -> Any:
    calls = _mltrace_calls
    if calls.dynamo.is_tracing():
        return calls.original(self, *args, **kwargs)
    call = calls.enter(self, args, kwargs)
    if call is None:
        return calls.original(self, *args, **kwargs)
    try:
        result = calls.original(self, *args, **kwargs)
    finally:
        calls.show()
    if call.result:
        calls.part.run(calls.after, call, result)
    return result


class Calls:
    def __init__(self) -> None:
        self.dynamo = hooks.dynamo
        # The thread that runs the loop, and how many calls that hide modules are under way in it.
        self.thread, self.depth = get_ident(), 0
        self.is_resting = False
        # The owner, the name and both versions of the function that runs a backward pass.
        self._backward: tuple[Any, str, Any, Any] | None = None
        self._function: Any = FunctionType(_watched.__code__, {})
        self._watching = self._own = _watched.__code__
        self.part = hooks.part("work")

    def watch(self, torch: Any, before: hooks.Handler, after: Callable[[Call, Any], None]) -> None:
        """Call two handlers round each outermost call. Its `args` are the module and a tuple.

        The second gets the output too, and is called only if the first has set `call.result`.
        """
        function = torch.nn.Module.__call__
        if function.__closure__:
            raise TypeError("another library has replaced Module.__call__")
        self._before, self.after = before, after
        if function is self._function:
            return
        self.original: Callable[..., Any] = FunctionType(function.__code__, function.__globals__)
        function.__globals__["_mltrace_calls"] = self
        self._function, self._own, function.__code__ = function, function.__code__, self._watching

    def hide(self) -> bool:
        """Stop watching until `show` is called. Only the loop's thread may, and gets True."""
        if self.is_resting or get_ident() != self.thread:
            return False
        self.depth += 1
        self._function.__code__ = self._own
        return True

    def show(self) -> None:
        self.depth -= 1
        if not (self.depth or self.is_resting) and self.part.is_on:
            self._function.__code__ = self._watching

    def watch_backward(self, torch: Any, handler: hooks.Handler) -> None:
        """Call a handler after each backward pass, whose recomputed layers are not outermost."""
        owner, name = torch.autograd, torch_internals.RUN_BACKWARD
        original, backward = getattr(owner, name), hooks.part("backward")
        backward.modules = self
        backward.wrap(owner, name, handler)
        self._backward = owner, name, getattr(owner, name), original

    def rest(self, is_resting: bool) -> None:
        """Watch nothing for a while, or watch again."""
        if is_resting != self.is_resting:
            self.is_resting = is_resting
            self._function.__code__ = self._own if is_resting or self.depth else self._watching
            if self._backward:
                owner, name, *versions = self._backward
                if getattr(owner, name) in versions:
                    setattr(owner, name, versions[is_resting])

    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call | None:
        """Return the call if the modules within it are hidden now."""
        own = module.__dict__
        # A loss, a metric or a transform has no parameters and no layers, and is no model.
        if not (own.get("_modules") or own.get("_parameters") or _TRACED in own):
            return None
        call = Call((module, args), kwargs, 0.0)
        self.part.run(self._before, call)
        return call if self.hide() else None


_watched.__code__ = hooks.without_stack_level(_watched.__code__)
CALLS = Calls()
hooks.keep_from_dynamo(_watched, Calls.hide, Calls.show, Calls.enter)
