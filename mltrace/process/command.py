"""A command, and how it is stopped."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mltrace.record.redact import Redactor


@dataclass(frozen=True)
class Stop:
    """The signals are spread evenly over the grace period, at whose end comes SIGKILL."""

    # None is SIGINT after Ctrl-C, as in a shell, and otherwise SIGTERM.
    signals: tuple[int, ...] | None = None
    grace_s: float = 10.0


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...]
    cwd: Path
    # Changes to mltrace's own environment. None removes a variable.
    env: Mapping[str, str | None] = field(default_factory=dict)
    timeout_s: float | None = None
    stop: Stop = Stop()

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        return {name: value for name, value in {**base, **self.env}.items() if value is not None}

    def as_shell(self, redactor: Redactor) -> str:
        """One line that does the same in a shell, with its secrets masked."""
        env = redactor.tree(self.env)
        unset = [word for name, value in env.items() if value is None for word in ("-u", name)]
        assigned = [f"{name}={value}" for name, value in env.items() if value is not None]
        words = [*(["env", *unset, *assigned] if env else []), *redactor.tree(self.argv)]
        return f"cd {shlex.quote(str(self.cwd))} && {shlex.join(words)}"
