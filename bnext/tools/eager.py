"""Keeping torch.compile away from code that it would do no good to."""

import contextlib
import sys

import torch


def uncompiled() -> contextlib.AbstractContextManager[object]:
    """Compiled code does not notice new hooks. There is none until the compiler is imported."""
    if "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")
    return contextlib.nullcontext()
