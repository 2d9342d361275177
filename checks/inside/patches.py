"""The patches of `ddpdoctor run --fix` for the store of the rendezvous."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from typing import Any, Callable, Iterator
from urllib.parse import parse_qsl, urlparse

NEVER_REACHED = 2**30
RANK_ARGUMENTS = ("rank", "world_size")
USE_LIBUV_POSITION = 8


def file_store_for_missing_handlers(c10d: Any, folder: str, tell: Callable[..., None]) -> None:
    """Register handlers for env:// and tcp:// that use a file in `folder`."""
    import hashlib

    rendezvous, init_process_group = sys.modules["torch.distributed.rendezvous"], c10d.init_process_group
    parameters = list(inspect.signature(init_process_group).parameters)
    given: list[str] = []

    @functools.wraps(init_process_group)
    def note_the_arguments(*positional: Any, **named: Any) -> Any:
        given[:] = [*parameters[: len(positional)], *named]
        return init_process_group(*positional, **named)

    def use_a_file(url: str, **_: Any) -> Iterator[Any]:
        dist, parts = sys.modules["torch.distributed"], urlparse(url)
        query = dict(parse_qsl(parts.query))
        rank, world_size = (int(query.get(name) or os.environ[name.upper()]) for name in RANK_ARGUMENTS)
        tell("init_process_group", given=given, from_variables=[name for name in RANK_ARGUMENTS if name not in query])
        master = parts.netloc or os.environ.get("MASTER_PORT", "")
        # The file is kept for the whole run, and each rendezvous in it gets keys of its own.
        store = dist.FileStore(os.path.join(folder, hashlib.sha256(master.encode()).hexdigest()[:16]), NEVER_REACHED)
        number = (store.add("arrivals", 1) - 1) // world_size
        yield dist.PrefixStore(str(number), store), rank, world_size

    for scheme in ("env", "tcp"):
        if scheme not in rendezvous._rendezvous_handlers:
            rendezvous.register_rendezvous_handler(scheme, use_a_file)
            c10d.init_process_group = note_the_arguments


def store_without_libuv(c10d: Any, folder: str, tell: Callable[..., None]) -> None:
    """Have every TCPStore made without libuv.

    The class itself is changed, since torchrun makes its stores directly and ignores USE_LIBUV.
    """
    store_class = sys.modules["torch._C._distributed_c10d"].TCPStore
    initialise = store_class.__init__

    def initialise_without_libuv(store: Any, *positional: Any, **named: Any) -> None:
        if named.get("use_libuv", all(positional[USE_LIBUV_POSITION:])):
            tell("TCPStore", made_by=sys._getframe(1).f_globals.get("__name__"), given=list(named))
        initialise(store, *positional[:USE_LIBUV_POSITION], **{**named, "use_libuv": False})

    store_class.__init__ = initialise_without_libuv
