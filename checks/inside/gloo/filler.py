"""Routing each call to Gloo or to a transfer, in the order that NCCL would keep."""

from __future__ import annotations

import functools
import time
import weakref
from typing import Any, Callable

from .calls import Call, is_gloo, torch
from .functional import serve_functional_collectives
from .gaps import BARRIER, COALESCING, POLLING, STRIDED, Gaps
from .order import Memory, Unfinished
from .transfer import Transfer
from .work import Work, work_class

Tell = Callable[..., None]
SECONDS_TO_AGREE = 10


class Filler:
    """Decides for each call whether Gloo can make it, and makes it otherwise."""

    def __init__(self, tell: Tell) -> None:
        self.gaps = Gaps()
        self.factors: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """PREMUL_SUM's factor by the options that hold it, on a release that doesn't give it back."""
        self.gloo: dict[str, Any] = {}
        """The methods as they were."""
        self._tell = tell
        self._unfinished: weakref.WeakKeyDictionary[Any, Unfinished] = weakref.WeakKeyDictionary()
        """By group."""
        self._coalescing: dict[Any, list[Work]] = {}
        self._agreement_key = f"ddpdoctor-gloo-gaps/{sorted(self.gaps.has)}"
        self._to_agree: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        """The default group's store, until the ranks are known to agree."""
        self._kernels: Any = None

    def tell(self, gap: str, call: str) -> None:
        self._tell(gap, function=call)

    def make_group(self, original: Any, *positional: Any, **named: Any) -> Any:
        """Before the default group is made, count this rank among those that fill the same gaps."""
        if len(positional) < 5 or not ("gloo" in str(positional[3]) or positional[3] == "undefined"):
            return original(*positional, **named)
        self._kernels = self._kernels or serve_functional_collectives(self)
        if positional[2]:  # The ranks of a subgroup.
            return original(*positional, **named)
        store = positional[4]
        store.add(self._agreement_key, 1)
        made = original(*positional, **named)
        self._to_agree[made[0] if isinstance(made, tuple) else made] = store
        return made

    def require_agreement(self) -> None:
        """Raise unless all ranks fill the same gaps, since they would otherwise send different things."""
        for world, store in list(self._to_agree.items()):
            deadline = time.monotonic() + SECONDS_TO_AGREE
            try:
                while store.add(self._agreement_key, 0) < world.size() and time.monotonic() < deadline:
                    time.sleep(0.1)
                agreeing = store.add(self._agreement_key, 0)
            except RuntimeError:  # The rank that served the store has finished.
                agreeing = world.size()
            if agreeing < world.size():
                raise RuntimeError(
                    f"ddpdoctor can't supply what Gloo lacks: only {agreeing} of {world.size()} ranks run under --fix "
                    f"with a torch like {torch.__version__}. Give every node the same torch, and --fix."
                )
            self._to_agree.pop(world, None)

    def intercept(self, name: str, original: Any, group: Any, *positional: Any, **named: Any) -> Any:
        """Take the place of the method `name` of a group."""
        try:
            call: Call | None = Call(name, group, positional, named)
        except (TypeError, KeyError, StopIteration):
            call = None  # torch says what is wrong with the arguments.
        if call is None or (call.all and not is_gloo(group, call.all[0].device)):
            return original(group, *positional, **named)
        memory, unfinished = Memory.of(call), self.unfinished(group)
        running = unfinished.make_way_for(memory)
        earlier = [] if call.method.has_peer else running
        if name == "barrier" and not all(work.can_be_polled for work in earlier):
            self.tell(BARRIER, "barrier")
        work = self._start(call, earlier, functools.partial(original, group, *positional, **named))
        if not call.method.has_peer:
            unfinished.add(work, memory)
        self._coalescing.get(group, []).append(work)
        return work

    def unfinished(self, group: Any) -> Unfinished:
        return self._unfinished.setdefault(group, Unfinished())

    def _start(self, call: Call, earlier: list[Work], as_it_is: Callable[[], Any]) -> Work:
        """Start the call, as it is or on copies. Its Work ends after the `earlier` ones."""
        wire, local = list(self.gaps.wire_gaps(call)), list(self.gaps.local_gaps(call))
        for gap in wire + local:
            self.tell(gap, call.method.call)
        if wire or STRIDED in local:  # A rank without the patch would send its elements in the order of its memory.
            self.require_agreement()
        if wire or local or call.name == "alltoall":  # Whether Gloo takes the lists depends on every rank's shapes.
            return Transfer(self, call, wire).start(earlier)
        handle_gap = self.gaps.handle_gap(call)
        tell = functools.partial(self.tell, handle_gap, call.method.call) if handle_gap else None
        return work_class()([*earlier, as_it_is()], call.outputs, tell=tell, can_be_polled=handle_gap != POLLING)

    def start_coalescing(self, original: Any, group: Any, device: Any) -> None:
        if is_gloo(group, torch.device(device)):
            self.tell(COALESCING, "_coalescing_manager")
            self._coalescing[group] = []
        else:
            original(group, device)

    def end_coalescing(self, original: Any, group: Any, *positional: Any) -> Any:
        if group not in self._coalescing:
            return original(group, *positional)
        works = self._coalescing.pop(group)
        return work_class()(works, [output for work in works for output in work.outputs])
