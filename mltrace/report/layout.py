"""Numbers and tables as plain text."""

import io
import math
from collections.abc import Iterable, Sequence


def cell(value: float | None) -> str:
    """Three significant digits or more, and a dash for what was not measured."""
    if value is None:
        return "-"
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{min(max(decimals, 0), 6)}f}"


def columns(titles: Sequence[str], rows: Iterable[Sequence[str]], left: int) -> str:
    """The first `left` columns are text. Nothing is cut to a terminal's width."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for number, title in enumerate(titles):
        table.add_column(Text(title), justify="left" if number < left else "right")
    for row in rows:
        table.add_row(*map(Text, row))
    text = io.StringIO()
    Console(file=text, width=10_000, color_system=None, force_terminal=False).print(table)
    return "\n".join(map(str.rstrip, text.getvalue().splitlines()))


def spreadsheet_text(value: object) -> object:
    """Keep a spreadsheet from taking text for a formula."""
    risky = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if risky else value
