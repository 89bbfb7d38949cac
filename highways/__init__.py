"""Gradient flow from the ResNet skip to the LSTM: one family of JAX cells, and probes that measure it."""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Each name is imported on first use, so that the command line can answer before JAX has loaded.
_EXPORTS = {
    "family.activations": ("sigmoid", "tanh"),
    "family.cell": ("Cell",),
    "family.highway": ("CoupledHighwayCell", "GRUCell", "HighwayCell", "RNNCell", "ResNetCell", "ScalarHighwayCell"),
    "family.lstm": ("LSTMCell", "NoForgetLSTMCell", "PeepholeLSTMCell"),
    "family.lstm_1997": ("LSTM1997Cell",),
    "family.members": ("MEMBERS", "make_cell"),
    "family.rule": ("Terms",),
    "networks.connection": ("Connection",),
    "networks.depth": ("Stack", "make_stack"),
    "networks.layers": ("Recurrent", "StackedCell", "make_recurrent"),
    "networks.time": ("Trace", "trace", "unroll"),
    "probes.flow": ("depth_flow", "gradient_flow"),
    "probes.dependence": ("InputDependence", "input_dependence"),
    "probes.jacobian": ("Directions", "LaggedJacobian", "lagged_jacobian", "singular_values"),
    "probes.loss": ("WeightShares", "loss_flow", "weight_shares"),
    "probes.lyapunov": ("LyapunovSpectrum", "lyapunov_spectrum"),
    "probes.time_scales": ("TimeScales", "time_scales"),
    "probes.result": ("Flow", "PrecisionWarning"),
}
_HOME = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOME)


class _Package(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name == "plots":
            return importlib.import_module("highways.plots")
        if name not in _HOME:
            raise AttributeError(f"module 'highways' has no attribute {name!r}")
        return getattr(importlib.import_module(f"highways.{_HOME[name]}"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing the module `compare` must not hide the function `compare`.
        if name not in _HOME or not isinstance(value, ModuleType):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return [*__all__, "__version__"]


sys.modules[__name__].__class__ = _Package
