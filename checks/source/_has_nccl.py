"""Edits that choose Gloo only on a machine without NCCL, so that they can be committed."""

from __future__ import annotations

import ast

from ddpdoctor.scan import PythonSource

from ..remedies.edits import EditedFile, Unsafe

FUNCTION = "is_nccl_available"
PACKAGES_THAT_NEED_TORCH = {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "deepspeed"}
ONLY_WITHOUT_NCCL = f"only if torch.distributed.{FUNCTION}() is false"


def imports_torch(source: PythonSource) -> bool:
    """A file that doesn't may be a configuration, whose loader may not allow the import."""
    return any(name.partition(".")[0] in PACKAGES_THAT_NEED_TORCH for name in source.imports.values())


def nccl_test(file: EditedFile, node: ast.expr) -> str:
    """The call that asks for NCCL at this node. An import is added for it if need be."""
    name = file.name_for(f"torch.distributed.{FUNCTION}", node)
    if name:
        return f"{name}()"
    statement = file.statement_of(node)
    is_in_a_class = isinstance(file.source.parents[statement], ast.ClassDef)  # The import would add an attribute.
    if is_in_a_class or not imports_torch(file.source) or file.uses_name(FUNCTION):
        raise Unsafe
    file.insert_above(statement, f"from torch.distributed import {FUNCTION}")
    return f"{FUNCTION}()"
