"""Converts dataclasses to JSON values and back, checking the values against the classes' annotations."""

from __future__ import annotations

import collections.abc
import dataclasses
import enum
import functools
import typing
from typing import Any, Iterator, Literal, Mapping, TypeVar, cast

from ddpdoctor.model.annotations import is_union, type_of

T = TypeVar("T")

UNSAVED = {"saved": False}
"""Field metadata for a value that stays in this process."""

SCALARS: dict[Any, str] = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
NOT_FINITE = ("inf", "-inf", "nan")
"""JSON has no such numbers, so they are written as text."""
COLLECTIONS: dict[Any, Any] = {
    list: list,
    set: set,
    frozenset: frozenset,
    tuple: tuple,
    collections.abc.Sequence: tuple,
}
MAPPINGS = (dict, collections.abc.Mapping)


class ShapeError(ValueError):
    """A JSON value is not what its place calls for."""


def saved_up_to(items: int) -> dict[str, Any]:
    """Field metadata for a tuple of which only the first few items are written."""
    return {"max_items": items}


def saved_fields(cls: Any) -> list[dataclasses.Field[Any]]:
    """The fields of a dataclass that go into JSON."""
    return [field for field in dataclasses.fields(cls) if field.metadata.get("saved", True)]


def is_required(field: dataclasses.Field[Any]) -> bool:
    """Whether the field has no default."""
    return field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING


@functools.lru_cache(maxsize=None)
def typed_fields(cls: Any) -> list[tuple[dataclasses.Field[Any], Any]]:
    """The saved fields of a dataclass, each with its type."""
    return [(field, type_of(cls, field)) for field in saved_fields(cls)]


def to_json(value: Any) -> Any:
    """Convert a value to dicts, lists and scalars. What has no JSON form becomes its `str`."""
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, enum.Enum):
        return to_json(value.value)
    if isinstance(value, float):
        return value if abs(value) < float("inf") else str(value)
    if dataclasses.is_dataclass(value):
        return {field.name: to_json(_saved_part(value, field)) for field in saved_fields(value)}
    if isinstance(value, Mapping):
        return {str(key): to_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_json(item) for item in value]
    if isinstance(value, (set, frozenset)):
        return sorted((to_json(item) for item in value), key=str)
    return str(value)


def _saved_part(owner: Any, field: dataclasses.Field[Any]) -> Any:
    value = getattr(owner, field.name)
    return value[: field.metadata["max_items"]] if "max_items" in field.metadata else value


def from_json(cls: type[T], value: object) -> T:
    """Build the dataclass `cls` from its JSON form, or raise ShapeError. Keys that it doesn't know are passed over."""
    return cast(T, _convert(cls, value, cls.__name__.lower()))


def _convert(hint: Any, value: Any, where: str) -> Any:
    if hint is Any:
        return value
    if hint in SCALARS:
        return _convert_scalar(hint, value, where)
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if is_union(hint):
        return _convert_union(arguments, value, where)
    if origin is Literal:
        _expect(value in arguments, where, f"one of {', '.join(map(str, arguments))}")
        return value
    if origin in COLLECTIONS:
        return COLLECTIONS[origin](_convert_items(origin, arguments, value, where))
    if origin in MAPPINGS:
        return _convert_mapping(arguments, value, where)
    if isinstance(hint, enum.EnumMeta):
        members: list[Any] = [member for member in cast(Any, hint) if to_json(member) == value]
        _expect(bool(members), where, f"a {hint.__name__}")
        return members[0]
    if not dataclasses.is_dataclass(hint):
        raise TypeError(f"{where} is annotated as {hint}, which can't be read from JSON")
    _expect(isinstance(value, dict), where, "an object")
    return cast(Any, hint)(**dict(_convert_fields(hint, value, where)))


def _convert_scalar(hint: Any, value: Any, where: str) -> Any:
    if hint is float and value in NOT_FINITE:
        return float(value)
    _expect(type(value) is hint or (hint is float and type(value) is int), where, f"of type {SCALARS[hint]}")
    return value


def _convert_union(options: tuple[Any, ...], value: Any, where: str) -> Any:
    if value is None and type(None) in options:
        return None
    errors = []
    for option in options:
        try:
            return _convert(option, value, where)
        except ShapeError as error:
            errors.append(error)
    raise errors[0]


def _convert_items(origin: Any, arguments: tuple[Any, ...], value: Any, where: str) -> list[Any]:
    _expect(isinstance(value, list), where, "a list")
    has_fixed_length = origin is tuple and bool(arguments) and arguments[-1] is not Ellipsis
    hints = arguments if has_fixed_length else (arguments[:1] or (Any,)) * len(value)
    _expect(len(hints) == len(value), where, f"a list of {len(hints)}")
    return [_convert(hints[index], item, f"{where}[{index}]") for index, item in enumerate(value)]


def _convert_mapping(arguments: tuple[Any, ...], value: Any, where: str) -> dict[Any, Any]:
    _expect(isinstance(value, dict), where, "an object")
    key_hint, item_hint = arguments or (str, Any)
    return {_convert_key(key_hint, key, where): _convert(item_hint, value[key], f"{where}.{key}") for key in value}


def _convert_key(hint: Any, key: str, where: str) -> Any:
    """JSON's keys are text, whatever they were."""
    if hint is not int:
        return key
    _expect(key.lstrip("-").isdecimal(), f"the key {key!r} of {where}", "a number")
    return int(key)


def _convert_fields(cls: Any, value: dict[str, Any], where: str) -> Iterator[tuple[str, Any]]:
    for field, hint in typed_fields(cls):
        if field.name in value:
            yield field.name, _convert(hint, value[field.name], f"{where}.{field.name}")
        elif is_required(field):
            raise ShapeError(f"{where}.{field.name} is missing")


def _expect(holds: bool, where: str, wanted: str) -> None:
    if not holds:
        raise ShapeError(f"{where} is not {wanted}")
