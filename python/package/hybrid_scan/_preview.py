"""The first rows of a result, for a notebook."""

from __future__ import annotations

import html

import pyarrow as pa

ROWS = 10
_COLUMNS = 50
_CHARACTERS = 60


def _text(column: pa.ChunkedArray, row: int) -> str:
    try:
        value = column[row].as_py()
    except (OverflowError, ValueError):
        # Arrow has times that Python's types cannot hold.
        return str(column.slice(row, 1).combine_chunks().to_string(skip_new_lines=True))
    return "null" if value is None else str(value)


def _escaped(text: str) -> str:
    return html.escape(text if len(text) <= _CHARACTERS else text[: _CHARACTERS - 1] + "…")


def to_html(table: pa.Table) -> str:
    """`table` has one row more than is shown, if the result has that many."""
    shown = table.select(range(min(table.num_columns, _COLUMNS))).slice(0, ROWS)
    head = "".join(
        f"<th>{_escaped(field.name)}<br><small>{_escaped(str(field.type))}</small></th>"
        for field in shown.schema
    )
    body = "".join(
        "<tr>"
        + "".join(f"<td>{_escaped(_text(each, row))}</td>" for each in shown.columns)
        + "</tr>"
        for row in range(shown.num_rows)
    )
    note = f"the first {ROWS} rows" if table.num_rows > ROWS else f"{table.num_rows} rows"
    if table.num_columns > _COLUMNS:
        note += f", {_COLUMNS} of {table.num_columns} columns"
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table><p>{note}</p>"
