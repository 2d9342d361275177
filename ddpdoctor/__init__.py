"""Will distributed PyTorch start here, and if not, what exactly do I change?"""

__version__ = "0.2.0"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ddpdoctor.api import *  # noqa: F403
    from ddpdoctor.library.calls import diagnose as diagnose
    from ddpdoctor.library.calls import preflight as preflight
else:
    _CALLS = ("diagnose", "preflight")

    # Training scripts import this package, so nothing is loaded until it is used.
    def __getattr__(name):
        import importlib.util

        if name in _CALLS:
            return getattr(importlib.import_module(f"{__name__}.library.calls"), name)
        if name == "__all__":
            return [*importlib.import_module(f"{__name__}.api").__all__, *_CALLS]
        is_a_module = name.startswith("_") or importlib.util.find_spec(f"{__name__}.{name}")
        if not is_a_module and name in __getattr__("__all__"):
            return globals().setdefault(name, getattr(importlib.import_module(f"{__name__}.api"), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__getattr__("__all__")})
