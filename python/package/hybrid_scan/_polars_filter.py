"""A Polars predicate as a filter of the scan.

The filter keeps every row that the predicate does, and Polars then applies the predicate. So any
part that is not understood here, or might mean something else to the scan, is left out.
"""

from __future__ import annotations

import json
import re
from decimal import Decimal
from typing import Any, TypeAlias

import polars as pl
import pyarrow as pa

from ._arguments import NativeFilter

# An OR of ANDs.
Terms: TypeAlias = list[list[tuple[str, str, pa.Table]]]

_MOST_ALTERNATIVES = 256
_COMPARISONS = {"Eq": "==", "NotEq": "!=", "Lt": "<", "LtEq": "<=", "Gt": ">", "GtEq": ">="}
_OPPOSITES = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}
_BOUNDS = {"Both": (">=", "<="), "Left": (">=", "<"), "Right": (">", "<="), "None": (">", "<")}
_UNITS = {"Milliseconds": "ms", "Microseconds": "us", "Nanoseconds": "ns"}
_STRINGS = (pa.string(), pa.large_string(), pa.string_view())
_BINARIES = (pa.binary(), pa.large_binary(), pa.binary_view())


def _everything() -> Terms:
    return [[]]


def to_filter(predicate: pl.Expr, schema: pa.Schema) -> NativeFilter:
    try:
        tree = json.loads(predicate.meta.serialize(format="json"))
        terms = _Translator(schema).terms(tree, negated=False)
    except (pl.exceptions.PolarsError, RecursionError):
        # It holds a Python function, say, or is a chain of thousands.
        return None
    return terms if all(terms) else None


def _both(left: Terms, right: Terms) -> Terms:
    if len(left) * len(right) > _MOST_ALTERNATIVES:
        return min(left, right, key=len)
    return [one + other for one in left for other in right]


def _either(left: Terms, right: Terms) -> Terms:
    return left + right if all(left) and all(right) else _everything()


def _term(name: str, operator: str, values: pa.Array) -> Terms:
    return [[(name, operator, pa.Table.from_arrays([values], ["value"]))]]


def _entries(data_type: pa.DataType) -> pa.DataType:
    return data_type.value_type if pa.types.is_dictionary(data_type) else data_type


def _value(literal: Any, own: pa.DataType) -> pa.Array | None:
    """A literal as one value of a column's type, if it is exactly that."""
    match literal:
        case {"Literal": {"Scalar": dict(scalar)}} if len(scalar) == 1:
            [(kind, value)] = scalar.items()
        case _:
            return None
    match kind, value:
        case "String", str() if own in _STRINGS:
            own = pa.string()
        case "Binary", list() if own in _BINARIES:
            own, value = pa.binary(), bytes(value)
        case "Decimal", [int(units), int(), int(scale)] if pa.types.is_decimal(own):
            value = Decimal(f"{units}e{-scale}")
        case "Datetime", [int(ticks), str(unit), zone] if pa.types.is_timestamp(own):
            if _UNITS.get(unit) != own.unit or (zone is None) != (own.tz is None):
                return None
            value = ticks
        case "Date", int() if own == pa.date32():
            pass
        case "Boolean", bool() if own == pa.bool_():
            pass
        # NaN and the infinities come as nulls, and so do not match.
        case "Float32" | "Float64", float() if pa.types.is_floating(own):
            if kind != f"Float{own.bit_width}":
                return None
        case _, int() if kind.startswith(("Int", "UInt")) and pa.types.is_integer(own):
            pass
        case _:
            return None
    try:
        return pa.array([value], own)
    except (pa.ArrowException, OverflowError):
        return None


class _Translator:
    def __init__(self, schema: pa.Schema) -> None:
        self._schema = schema

    def _type(self, name: str) -> pa.DataType:
        position = self._schema.get_field_index(name)
        return pa.null() if position < 0 else self._schema.field(position).type

    def terms(self, node: Any, *, negated: bool) -> Terms:
        """Keeps the rows for which `node` is true or, if it is `negated`, false."""
        match node:
            case {"BinaryExpr": {"left": left, "op": "And" | "Or" as word, "right": right}}:
                join = _both if (word == "And") != negated else _either
                return join(self.terms(left, negated=negated), self.terms(right, negated=negated))
            case {"BinaryExpr": {"left": left, "op": str(op), "right": right}} if (
                op in _COMPARISONS
            ):
                return self._compare(left, _COMPARISONS[op], right, negated=negated)
            case {"Function": {"function": {"Boolean": "Not"}, "input": [inner]}}:
                return self.terms(inner, negated=not negated)
            case {"Function": {"function": function, "input": [{"Column": str(name)}, *others]}}:
                return self._call(function, name, others, negated=negated)
            case {"Column": str(name)} if self._type(name) == pa.bool_():
                return _term(name, "==", pa.array([not negated]))
        return _everything()

    def _compare(self, left: Any, operator: str, right: Any, *, negated: bool) -> Terms:
        match left, right:
            case {"Column": str(name)}, literal:
                pass
            case literal, {"Column": str(name)}:
                operator = _MIRRORED.get(operator, operator)
            case _:
                return _everything()
        own, operator = self._type(name), _OPPOSITES[operator] if negated else operator
        value = _value(literal, _entries(own))
        # An Enum is ordered as its labels were declared.
        if value is None or (pa.types.is_dictionary(own) and operator not in ("==", "!=")):
            return _everything()
        if pa.types.is_floating(own) and operator in (">", ">="):
            # To Polars a NaN is greater than any number.
            operator += " or nan"
        return _term(name, operator, value)

    def _call(self, function: Any, name: str, others: list[Any], *, negated: bool) -> Terms:
        own = _entries(self._type(name))
        if pa.types.is_nested(own) or pa.types.is_null(own):
            return _everything()
        match function, others:
            case {"Boolean": "IsNull" | "IsNotNull" as test}, []:
                return _term(name, "in" if (test == "IsNull") != negated else "not in", pa.nulls(1))
            case {"Boolean": {"IsBetween": {"closed": str(closed)}}}, [_, _] if closed in _BOUNDS:
                low, high = (
                    self._compare({"Column": name}, operator, bound, negated=negated)
                    for operator, bound in zip(_BOUNDS[closed], others, strict=True)
                )
                return (_either if negated else _both)(low, high)
            case {"Boolean": {"IsIn": {"nulls_equal": False}}}, [
                {"Literal": {"Scalar": {"List": list(stream)}}}
            ]:
                return _among(name, own, bytes(stream), "not in" if negated else "in")
            case {"StringExpr": test}, [{"Literal": {"Scalar": {"String": str(text)}}}]:
                if own in _STRINGS and not negated:
                    return _like(name, test, re.sub(r"[\\%_]", r"\\\g<0>", text))
        return _everything()


def _among(name: str, own: pa.DataType, stream: bytes, operator: str) -> Terms:
    values = pa.ipc.open_stream(stream).read_all().column(0).combine_chunks()
    if own in _STRINGS and values.type in _STRINGS:
        values = values.cast(pa.large_string())
    elif values.type != own or not (pa.types.is_integer(own) or pa.types.is_temporal(own)):
        return _everything()
    return _term(name, operator, values.drop_null())


def _like(name: str, test: Any, text: str) -> Terms:
    match test:
        case "StartsWith":
            pattern = f"{text}%"
        case "EndsWith":
            pattern = f"%{text}"
        case {"Contains": {"literal": True}}:
            pattern = f"%{text}%"
        case _:
            return _everything()
    return _term(name, "like", pa.array([pattern]))
