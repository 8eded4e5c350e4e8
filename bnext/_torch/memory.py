"""Allocation without the dispatcher, as torch.compile's generated code does it."""

from collections.abc import Callable

import torch

from . import find, perhaps

# They take (sizes, strides, dtype), and the second allocates on `current_card()`.
empty_on_cpu = find("_C:_dynamo.guards._empty_strided_cpu", None)
empty_on_cuda = find("_C:_dynamo.guards._empty_strided_cuda", None)

current_card: Callable[[], int] = find("_C:_cuda_getDevice", torch.cuda.current_device)

fills_new_tensors: Callable[[], bool] = find("_C:_get_deterministic_algorithms", perhaps)
"""Whether `torch.empty` may fill what it returns, as those two never do."""
