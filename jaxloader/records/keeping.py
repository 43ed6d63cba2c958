"""Reads the fields that `keep=` names, as the values of columns."""

from collections.abc import Mapping

import numpy as np

from jaxloader.errors import DataError
from jaxloader.records.fields import describe, field_at, listed, text_field
from jaxloader.records.locations import RecordLocation, quoted

Value = bool | int | float | str


def kept_value(record: object, place: RecordLocation, name: str) -> Value:
    """Returns the value of the field or path `name`. Raises DataError if a column cannot hold it."""
    value = needed_value(record, place, name, "keep=")
    if isinstance(value, str | bytes):
        return text_field({name: value}, place, name)
    if hasattr(value, "item") and np.ndim(value) == 0:  # type: ignore[arg-type]
        value = value.item()
    if isinstance(value, float) or (isinstance(value, int) and -(2**63) <= value < 2**63):
        return value
    advice = "Save it as text"
    if isinstance(value, Mapping | list) and value:
        part = next(iter(value)) if isinstance(value, Mapping) else 0
        advice += f", or keep a part of it by its path, as in keep=[{f'{name}.{part}'!r}]"
    raise DataError(
        f"{place}: the kept field {quoted(name)} is {describe(value)}, but a column holds booleans, numbers of "
        f"up to 64 bits, or text. {advice}."
    )


def needed_value(record: object, place: RecordLocation, name: str, option: str) -> object:
    """Returns the value of the field or path `name`. If it is missing, the error says that `option` names it."""
    fields = (
        record if type(record) is dict or isinstance(record, Mapping) else getattr(record, "__dict__", {})
    )
    if (value := field_at(fields, name)) is None:
        found = listed([key for key in fields if fields[key] is not None])
        raise DataError(
            f"{place}: the record has no value for {quoted(name)}, which {option} names; {found}. "
            "Fill it in, or remove the record."
        )
    return value
