"""Reads a dataclass's annotations as types, in any spelling and on any Python from 3.8.

`typing.get_type_hints` can't evaluate `X | None` before Python 3.10 or `tuple[X, ...]` before 3.9. It also evaluates
fields that are never saved, whose types may be imported for the type checker only.
"""

from __future__ import annotations

import ast
import dataclasses
import sys
import types
import typing
from typing import Any, Union

GENERICS: dict[Any, Any] = {
    tuple: typing.Tuple,
    list: typing.List,
    dict: typing.Dict,
    set: typing.Set,
    frozenset: typing.FrozenSet,
}


def type_of(cls: Any, field: dataclasses.Field[Any]) -> Any:
    """The type of a field of `cls`, read in the module of the class that declares it."""
    if not isinstance(field.type, str):
        return field.type
    dataclass_bases = filter(dataclasses.is_dataclass, reversed(cls.__mro__))
    owner = next(base for base in dataclass_bases if field in dataclasses.fields(base))
    return _evaluate(ast.parse(field.type, mode="eval").body, vars(sys.modules[owner.__module__]))


def is_union(hint: Any) -> bool:
    """Whether this is `Optional[X]`, `Union[X, Y]` or `X | Y`."""
    return typing.get_origin(hint) in (Union, getattr(types, "UnionType", Union))


def _evaluate(node: Any, namespace: dict[str, Any]) -> Any:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr):
        return Union[_evaluate(node.left, namespace), _evaluate(node.right, namespace)]
    if isinstance(node, ast.Tuple):
        return tuple(_evaluate(item, namespace) for item in node.elts)
    if isinstance(node, ast.Subscript):
        generic = _evaluate(node.value, namespace)
        arguments = node.slice if isinstance(node.slice, ast.expr) else node.slice.value  # 3.8 wraps it in an Index.
        return GENERICS.get(generic, generic)[_evaluate(arguments, namespace)]
    return eval(compile(ast.Expression(node), "<annotation>", "eval"), namespace)
