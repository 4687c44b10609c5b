"""Check that what was read from a JSON file has the types that its dataclass declares.

A damaged file is then noticed where it is read, and not by an exception somewhere later. The
measuring process uses this too, and must stay too small to import pydantic.
"""

from dataclasses import fields
from types import UnionType
from typing import TYPE_CHECKING, Any, TypeVar, get_args, get_origin

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_Record = TypeVar("_Record", bound="DataclassInstance")


def _fits(value: object, expected: Any) -> bool:
    origin, arguments = get_origin(expected), get_args(expected)
    if origin is UnionType:
        return any(_fits(value, option) for option in arguments)
    if origin is list:
        return isinstance(value, list) and all(_fits(item, arguments[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(_fits(v, arguments[1]) for v in value.values())
    if expected is float:
        return isinstance(value, int | float)
    # A type of another form, such as a Literal, is not checked.
    return isinstance(value, expected) if isinstance(expected, type) else True


def checked(record: _Record) -> _Record:
    """Return the record. Raises TypeError if one of its own fields has the wrong type."""
    for field in fields(record):
        if not _fits(getattr(record, field.name), field.type):
            raise TypeError(f"'{field.name}' has the wrong type")
    return record
