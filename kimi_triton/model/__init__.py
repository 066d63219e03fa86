"""One decoder and one vision tower, as plain modules over a backend's operations."""

from kimi_triton.model.decoder import Model

__all__ = ["Model"]
