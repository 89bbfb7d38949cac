"""Gradient flow from the ResNet skip to the LSTM: one family of JAX cells, and probes that measure it."""

import importlib.util
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from highways._api import *  # noqa: F403

__version__ = "0.1.0"


class _Package(ModuleType):
    """Imports the exports on first use, so that the command line can answer before JAX has loaded."""

    def __getattr__(self, name: str) -> Any:
        if name != "compare" and importlib.util.find_spec(f"highways.{name}"):
            return importlib.import_module(f"highways.{name}")
        if not name.startswith("_") or name == "__all__":
            api = importlib.import_module("highways._api")
            if name in (*api.__all__, "__all__"):
                return getattr(api, name)
        raise AttributeError(f"module 'highways' has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the module `compare` must not hide the function `compare`.
        if name != "compare" or not isinstance(value, ModuleType):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return [*self.__all__, "plots", "__version__"]


sys.modules[__name__].__class__ = _Package
