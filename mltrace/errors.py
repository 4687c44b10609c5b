"""The one error that users are meant to see."""


class UsageError(Exception):
    """Bad usage, config or input. The message is one line: the cause, then the next step."""
