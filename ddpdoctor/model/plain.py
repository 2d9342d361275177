"""Dataclasses to JSON values and back, checked against their annotations."""

from __future__ import annotations

import collections.abc
import dataclasses
import functools
import typing
from typing import Any, Iterator, Literal, Mapping, TypeVar, Union, cast

T = TypeVar("T")

UNSAVED = {"saved": False}
"""Field metadata for a value that stays in this process."""

SCALARS: dict[Any, str] = {str: "string", int: "integer", float: "number", bool: "boolean"}


class ShapeError(ValueError):
    """A JSON value is not what its place calls for."""


def saved_fields(cls: Any) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(cls) if field.metadata.get("saved", True)]


def is_required(field: dataclasses.Field[Any]) -> bool:
    return field.default is dataclasses.MISSING and field.default_factory is dataclasses.MISSING


@functools.lru_cache(maxsize=None)
def typed_fields(cls: Any) -> list[tuple[dataclasses.Field[Any], Any]]:
    hints = typing.get_type_hints(cls)
    return [(field, hints[field.name]) for field in saved_fields(cls)]


def to_plain(value: Any) -> Any:
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, float):
        return value if abs(value) < float("inf") else str(value)  # JSON has no NaN or infinity.
    if dataclasses.is_dataclass(value):
        return {field.name: to_plain(getattr(value, field.name)) for field in saved_fields(value)}
    if isinstance(value, Mapping):
        return {str(key): to_plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_plain(item) for item in value]
    if isinstance(value, (set, frozenset)):
        return sorted((to_plain(item) for item in value), key=str)
    return str(value)


def from_plain(cls: type[T], value: object) -> T:
    """Keys that `cls` doesn't know are passed over."""
    return cast(T, _convert(cls, value, cls.__name__.lower()))


def _convert(hint: Any, value: Any, where: str) -> Any:
    if hint is Any:
        return value
    if hint in SCALARS:
        _expect(type(value) is hint or (hint is float and type(value) is int), where, f"of type {SCALARS[hint]}")
        return value
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Union:
        return None if value is None else _convert(arguments[0], value, where)
    if origin is Literal:
        _expect(value in arguments, where, f"one of {', '.join(arguments)}")
        return value
    if origin is tuple:
        _expect(isinstance(value, list), where, "a list")
        return tuple(_convert(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(value))
    _expect(isinstance(value, dict), where, "an object")
    if origin is collections.abc.Mapping:
        return {key: _convert(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    return hint(**dict(_convert_fields(hint, value, where)))


def _convert_fields(cls: Any, value: dict[str, Any], where: str) -> Iterator[tuple[str, Any]]:
    for field, hint in typed_fields(cls):
        if field.name in value:
            yield field.name, _convert(hint, value[field.name], f"{where}.{field.name}")
        elif is_required(field):
            raise ShapeError(f"{where}.{field.name} is missing")


def _expect(holds: bool, where: str, wanted: str) -> None:
    if not holds:
        raise ShapeError(f"{where} is not {wanted}")
