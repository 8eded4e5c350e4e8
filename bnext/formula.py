"""Pickles of torch.fx graphs import this name from here."""

from .activations import zero_masked

__all__ = ["zero_masked"]
