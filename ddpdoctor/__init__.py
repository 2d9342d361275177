"""Will distributed PyTorch start here, and if not, what exactly do I change?"""

__version__ = "0.1.0"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ddpdoctor.api import *  # noqa: F403
else:
    # Training scripts import this package, so nothing is loaded until it is used.
    def __getattr__(name):
        if name == "__all__" or not name.startswith("_"):
            import importlib.util

            if importlib.util.find_spec(f"{__name__}.{name}") is None:
                api = importlib.import_module(f"{__name__}.api")
                if name == "__all__" or name in api.__all__:
                    return getattr(api, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *__getattr__("__all__")})
