"""Files of arrays and of weights. None of them can run code."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from highways.interop.weights import flatten

_UNREADABLE = (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error, safetensors.SafetensorError)
_TORCH = (".pt", ".pth", ".ckpt", ".bin", ".tar")


def read_numpy(path: Path) -> Any:
    """The array of a .npy file, or the arrays of a .npz file by name."""
    remedy = "It may be cut off, pickled or of another format. Save plain arrays with numpy.save or numpy.savez."
    with _reading(path, "NumPy", remedy), path.open("rb") as file:
        loaded = np.load(file, allow_pickle=False)
        return (
            loaded if isinstance(loaded, np.ndarray) else {name: a for name, a in loaded.items() if hasattr(a, "shape")}
        )


def read_weights(path: Path) -> dict[str, Any]:
    """All arrays of a .safetensors, .npz or PyTorch file, under dotted keys."""
    suffix = path.suffix.lower()
    if suffix == ".safetensors":
        with _reading(path, "safetensors", "It may be cut off, or of another format than its name says."):
            return flatten(safetensors.numpy.load_file(path))
    if suffix == ".npz":
        return flatten(read_numpy(path))
    if suffix not in _TORCH:
        raise ValueError(f"Weights are read from .safetensors, .npz and PyTorch's {', '.join(_TORCH)}, but got {path}.")
    try:
        import torch
    except ImportError:
        raise ValueError(f"Reading {path} needs PyTorch. Install torch, or save the weights as .safetensors.") from None
    remedy = "Only plain tensors are loaded, never objects or TorchScript. Save with torch.save(model.state_dict(), …)."
    with _reading(path, "PyTorch weights", remedy, Exception):
        return flatten(torch.load(path, map_location="cpu", weights_only=True))


@contextlib.contextmanager
def _reading(path: Path, kind: str, remedy: str, *also: type[Exception]) -> Iterator[None]:
    if not path.is_file():
        raise ValueError(f"There is no file {path}. Check the path.")
    try:
        yield
    except _UNREADABLE + also as error:
        # The first sentence names the cause. The libraries go on to suggest unsafe loading.
        cause = str(error).split("\n")[0].split(". ")[0].rstrip(".")
        raise ValueError(f"Cannot read {path} as a {kind} file ({cause}). {remedy}") from error
