"""Tables of text, as lines whose columns align, or as HTML."""

from collections.abc import Sequence
from html import escape

Rows = Sequence[Sequence[str]]
"""Rows of cells, the header first."""


def plain(rows: Rows) -> list[str]:
    """Names on the left, and the other columns flush right."""
    first, *others = _widths(rows)
    return [
        "  ".join([name.ljust(first), *map(str.rjust, cells, others)]).rstrip()
        for name, *cells in rows
    ]


def markdown(rows: Rows) -> list[str]:
    widths = _widths(rows)
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in ruled]


def html(rows: Rows) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>\n"

    body = "".join(row(cells, "td") for cells in rows[1:])
    return (
        "<div style='overflow-x: auto'><table>\n"
        f"<thead>{row(rows[0], 'th')}</thead>\n<tbody>{body}</tbody></table></div>\n"
    )


def _widths(rows: Rows) -> list[int]:
    return [max(map(len, column)) for column in zip(*rows, strict=True)]
