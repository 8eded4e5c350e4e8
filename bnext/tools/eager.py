"""Keeping torch.compile away from code that it would do no good to."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch


def uncompiled() -> contextlib.AbstractContextManager[object]:
    """Compiled code does not notice new hooks. There is none until the compiler is imported."""
    if "torch._dynamo" in sys.modules:
        return torch.compiler.set_stance("force_eager")
    return contextlib.nullcontext()


def inline_only(*functions: Callable[..., Any], callees_too: bool = False) -> None:
    """Let torch.compile trace through these functions, but never start a graph at one.

    After a graph break it starts one at every call. A helper that all modules pass through would
    reach the limit on recompilation, and the blocks under it would then not be compiled at all.
    """
    with contextlib.suppress(AttributeError):  # a private interface, and only speed depends on it
        frames: Any = torch._C._dynamo.eval_frame
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        strategy = frames._FrameExecStrategy(skip, skip if callees_too else default)
        for function in functions:
            frames.set_code_exec_strategy(function.__code__, strategy)
