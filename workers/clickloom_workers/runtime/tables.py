"""Tables of values, as people are shown them."""

import io
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from clickloom_workers.runtime.display import printable

if TYPE_CHECKING:
    from rich.table import Table


def shown(value: object) -> str:
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return printable(str(value))


def make_table(rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> Table:
    from rich import box
    from rich.table import Table
    from rich.text import Text

    rows = list(rows)
    table = Table(box=box.SIMPLE_HEAD, show_header=bool(header), show_edge=False, pad_edge=False)
    for index, column in enumerate(zip(*rows, strict=True)):
        numeric = not any(isinstance(value, str) for value in column)
        title = Text(printable(header[index])) if header else ""
        table.add_column(title, justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(shown(value)) for value in row))
    return table


def as_plain_text(parts: Iterable[str | Table]) -> str:
    from rich.console import Console

    text = io.StringIO()
    console = Console(file=text, width=200, color_system=None, force_jupyter=False)
    for part in parts:
        print(printable(part), file=text) if isinstance(part, str) else console.print(part)
    return text.getvalue().rstrip()
