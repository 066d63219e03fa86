"""Which Triton is installed. triton and triton-ascend write to one folder, and pip lets either overwrite the other."""

import base64
import hashlib
import importlib
import importlib.metadata
import importlib.util
from pathlib import Path

from kimi_kernels.errors import BackendError


def require_triton(device_type: str, extra: str | None = None) -> None:
    """Raise `BackendError` unless `import triton` gives a Triton for "cuda" or "npu". Either serves a CPU.

    `extra` is the extra to recommend, if it is not the one for serving on that device.
    """
    extra = extra or ("ascend" if device_type == "npu" else "triton")
    reinstall = f"run `pip uninstall -y triton triton-ascend`, then install the extra `{extra}`"
    ascend = _distribution("triton-ascend")
    ascend_on_top = ascend is not None and _is_intact(ascend)
    spec = importlib.util.find_spec("triton")
    present = spec is not None and spec.origin is not None  # an uninstall can leave a bare folder

    if not present and ascend is not None:
        raise BackendError(f"Uninstalling triton has removed triton-ascend's files too: {reinstall}.")
    if not present:
        raise BackendError(
            f"Triton is not installed: install the extra `{extra}`, or serve with --kernels torch."
        )
    if device_type == "npu" and ascend is None:
        raise BackendError(f"Ascend needs triton-ascend, and triton is installed instead: {reinstall}.")
    if device_type == "npu" and not ascend_on_top:
        raise BackendError(f"triton was installed over triton-ascend, which Ascend needs: {reinstall}.")
    if device_type == "cuda" and ascend_on_top:
        raise BackendError(f"triton-ascend has taken the place of triton, which a GPU needs: {reinstall}.")
    if ascend is not None and _distribution("triton") is not None:
        try:
            importlib.import_module("triton")
        except Exception as error:  # one package loads what is left of the other, which fails in many ways
            order = "triton-ascend over triton" if ascend_on_top else "triton over triton-ascend"
            raise BackendError(f"Installing {order} has left a broken mixture: {reinstall}.") from error


def _distribution(name: str) -> importlib.metadata.Distribution | None:
    return next(iter(importlib.metadata.distributions(name=name)), None)


def _is_intact(distribution: importlib.metadata.Distribution) -> bool:
    """Whether triton/__init__.py is still the file that this distribution installed."""
    for file in distribution.files or ():
        if file.parts == ("triton", "__init__.py") and file.hash:
            path = Path(file.locate())
            digest = hashlib.new(file.hash.mode, path.read_bytes() if path.exists() else b"").digest()
            return base64.urlsafe_b64encode(digest).decode().rstrip("=") == file.hash.value
    return True  # an editable install records no such file
