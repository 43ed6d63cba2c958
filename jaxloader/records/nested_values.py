"""Restores the lists and dicts that CSV, Arrow, pandas and NumPy change when they store them in a table."""

import ast
import json
import re
from collections.abc import Iterable
from typing import Any

import jiter
import numpy as np

from jaxloader.errors import DataError
from jaxloader.records.locations import JsonObject

_ESCAPE = r"""\\[\\'"nrtxuU]"""
_PRINTED = re.compile(
    rf"""[\s,)]+|(?:array|np\.\w+)\(|(?:dtype|shape)=\(?[^)]*  # Commas and NumPy's calls are skipped.
    |(?P<mark>[\[{{:])
    |(?P<value>'(?:[^'\\]++|{_ESCAPE})*+'|"(?:[^"\\]++|{_ESCAPE})*+"|[\]}}]|\.\.\.
        |(?:True|False|None|nan|np\.True_|np\.False_|-?\d[\d.]*+(?:e[-+]\d+)?)(?![\w-]))""",
    re.VERBOSE,
)
_NUMPY_WORDS = {"nan": "None", "np.True_": "True", "np.False_": "False"}


def parse_nested(value: object, where: object = None) -> Any:
    r"""Parses a cell that holds a list or dict as JSON, or as Python or NumPy print it. Returns other values as is.

    If `where` is given, a list that NumPy has shortened with "..." raises an error that starts with `where`.

    >>> parse_nested('[{"a": null}]'), parse_nested("[{'a': 1}\n {'a': array([2, 3])}]"), parse_nested("[a, b]")
    ([{'a': None}], [{'a': 1}, {'a': [2, 3]}], '[a, b]')
    """
    if isinstance(value, np.ndarray):
        return _from_pandas([value])[0]
    if not isinstance(value, str | bytes) or value.lstrip()[:1] not in ("[", "{", b"[", b"{"):
        return value
    try:
        text = value if isinstance(value, str) else value.decode()
        try:
            return json.loads(text)
        except json.JSONDecodeError:
            if "..." not in (tokens := _python_tokens(text)):
                (parsed,) = ast.literal_eval("".join(tokens))
                json.dumps(parsed)  # This raises for a set.
                # If Python would print this differently, then NumPy printed it, and it came through pandas.
                return parsed if repr(parsed) == text else _from_pandas([parsed])[0]
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return value
    if where is None:
        return value
    raise DataError(
        f"{where} is a list that NumPy printed with '...' in place of most items, which are lost. "
        "Save the table again, as JSON Lines or Parquet."
    )


def _python_tokens(text: str) -> list[str]:
    """Tokenizes `text` and adds a comma after each value. NumPy prints none, and Python would join ['a' 'b']."""
    tokens: list[str] = []
    at = 0
    while at < len(text):
        if not (match := _PRINTED.match(text, at)):
            raise ValueError
        if match["mark"]:
            tokens[len(tokens) - (match["mark"] == ":") :] = [match["mark"]]
        elif match["value"]:
            tokens += [_NUMPY_WORDS.get(match["value"], match["value"]), ","]
        at = match.end()
    return tokens


def drop_null_padding(value: Any, *, inner: bool = False) -> Any:
    """Removes the null keys that Arrow adds so that all objects in a column have the same keys.

    >>> drop_null_padding([{"a": 1, "b": None}, {"role": "user", "content": None}])
    [{'a': 1}, {'role': 'user', 'content': None}]
    """
    if _holds_containers(value):
        return [drop_null_padding(item, inner=inner) for item in value]
    if type(value) is not dict:
        return _from_pandas([value])[0] if isinstance(value, np.ndarray) else value
    # A chat message keeps its null text, which means that it is empty.
    kept = None if inner else "content" if value.get("role") else "value" if value.get("from") else None
    return {
        key: drop_null_padding(item, inner=True)
        for key, item in value.items()
        if item is not None or key == kept
    }


def _holds_containers(value: object) -> bool:
    return type(value) is list and not {list, dict, np.ndarray}.isdisjoint(map(type, value))


def _from_pandas(cells: list, *, whole_column: bool = False) -> list:
    """Restores cells that pandas made from Arrow's lists: no arrays, no null padding, and integers as integers.

    >>> _from_pandas([np.array([{"a": 1.0, "b": None}]), np.array([{"a": None, "b": 2.5}])])
    [[{'a': 1}], [{'b': 2.5}]]
    """
    cells = _without_arrays(cells)
    _restore_integers(cells, whole_column)
    return drop_null_padding(cells)


def _without_arrays(value: Any) -> Any:
    value = value.tolist() if isinstance(value, np.ndarray) else value
    if _holds_containers(value):
        return list(map(_without_arrays, value))
    return {key: _without_arrays(item) for key, item in value.items()} if type(value) is dict else value


def _restore_integers(values: list, whole_column: bool) -> None:
    """Converts floats back to integers, in place. pandas makes them floats if their key is null in any row.

    `values` are the values at the same path in each cell. If they are not the `whole_column`, a null under any
    key is taken as evidence that the objects are padded.
    """
    while any(type(value) is list for value in values):
        values = [item for value in values if _holds_containers(value) for item in value]
    objects = [value for value in values if type(value) is dict]
    for key in {key for each in objects for key in each}:
        found = [value.get(key) if type(value) is dict else None for value in values]
        evidence = found if whole_column else (item for each in objects for item in each.values())
        present = [item for item in found if item is not None]
        if all(type(item) is float and item.is_integer() for item in present) and None in evidence:
            for each in objects:
                if each.get(key) is not None:
                    each[key] = int(each[key])
        else:
            _restore_integers(found, whole_column)


def arrow_records(table: Any) -> list[JsonObject]:
    """Returns the rows of an Arrow table or batch as dicts."""
    records = table.to_pylist()
    for column in table.schema:
        name, kind, spelled = column.name, column.type, str(column.type)
        for record in records if "struct<" in spelled else ():
            record[name] = drop_null_padding(record[name])
        for record in records if "map<" in spelled or "arrow.json" in spelled else ():
            record[name] = _decoded(record[name], kind)
    return records


def _decoded(value: Any, kind: Any) -> Any:
    """Converts Arrow's maps from lists of pairs to dicts, and parses the values of its JSON type."""
    if isinstance(value, dict):
        return {key: _decoded(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "item_type"):
        return {key: _decoded(drop_null_padding(item), kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [_decoded(item, getattr(kind, "value_type", None)) for item in value]
    is_json = getattr(kind, "extension_name", "") == "arrow.json"
    return jiter.from_json(value.encode()) if value and is_json else value


def table_records(table: Any) -> Iterable[object] | None:
    """Returns the rows of a table of Arrow, pandas, Polars or Hugging Face `datasets`, or None for anything else."""
    if hasattr(table, "columns") and hasattr(table, "iterrows"):
        rows = table.astype(object).where(table.notna(), None).to_dict("records")
        # pandas stores Arrow's lists as arrays. Arrays of numbers are compact, so they are converted row by row.
        for key in rows[0] if rows else ():
            holders = [row for row in rows if type(row[key]) is np.ndarray and row[key].dtype == object]
            cells = _from_pandas([row[key] for row in holders], whole_column=True)
            for row, cell in zip(holders, cells, strict=True):
                row[key] = cell
        return (
            {key: cell.tolist() if type(cell) is np.ndarray else cell for key, cell in row.items()}
            for row in rows
        )
    if hasattr(table, "to_arrow"):
        table = table.to_arrow()
    if hasattr(table, "to_pylist"):
        return arrow_records(table) if hasattr(table, "schema") else table.to_pylist()
    if hasattr(table, "features") and hasattr(table, "with_format"):
        # Columns of its JSON type are not padded, so their nulls are kept.
        exact = {name for name, feature in (table.features or {}).items() if "Json(" in repr(feature)}
        return (
            {key: item if key in exact else drop_null_padding(item) for key, item in row.items()}
            for row in table
        )
    return None
