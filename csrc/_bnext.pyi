"""The compiled module. Private to bnext: it changes with the Python code that calls it."""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol

from torch import Tensor

from bnext.call import Call, Saved

INTERFACE: int
"""Changes whenever this file does, so that a stale build is noticed at import."""

CALL: tuple[str, ...]
SAVED: tuple[str, ...]
"""The fields of `Call` and `Saved`, in the order in which C++ reads them."""

ACTIVATIONS: tuple[str, ...]
"""The names that a `Fusion` may have, and "prelu", which needs an `EagerFusion`."""

STATS: tuple[str, ...]
"""The rows of `stats`: mean_hi, scale, shift, mean_lo, inv_std, count.

mean = mean_hi + mean_lo, scale = weight * inv_std, and y = (x - mean_hi) * scale + shift.
"""

CUDA_ARCHITECTURES: tuple[str, ...]
"""What the CUDA kernels were compiled for. Empty in a build without them."""

class Refused(RuntimeError):
    """The arguments do not describe a batch norm that the kernels can run. Nothing was changed."""

class Unavailable(RuntimeError):
    """This build has no kernels for the input's device; the message says why. Nothing changed."""

class Host(Protocol):
    """What needs torch's Python state. bnext/_native.py describes each."""

    empty_output: Callable[..., Tensor]
    shares_device: Callable[[], bool]
    is_profiling: Callable[[], bool]
    label: Callable[[str, str, bool], object]
    empty_on_cpu: Callable[..., Tensor] | None
    empty_on_cuda: Callable[..., Tensor] | None
    current_card: Callable[[], int]
    fills_new_tensors: Callable[[], bool]

def connect(host: Host, /) -> None:
    """Call it once, before anything else."""

def forward(
    call: Call, saves: bool, gated: bool, strides: Sequence[int] | None, /
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return (y, stats, gates). Tensors may have any strides, and x may be empty.

    With batch_stats, the running statistics are updated and the counter (int64, one element) goes
    up by one, where they are given; a batch of under two values changes neither.

    `stats` is None unless `saves`. It is (len(STATS), C), in float64 for float64 input and else in
    float32. `gates` is None unless `gated`, which is for relu and relu6: it holds each element's
    slope as one bit, in an order that depends on y's strides and that only `backward` knows.

    An `EagerFusion`'s slope has one value per channel.

    y has `strides`, which must be dense, or without them stock's.

    gather(local) takes this rank's (fields, C) partial and returns every rank's, (ranks, fields,
    C). It is called exactly once with batch_stats, before anything is changed.
    """

def statistics(call: Call, /) -> Tensor:
    """`forward` without its map: it updates the buffers, and returns `stats`."""

def apply(saved: Saved, gated: bool, /) -> tuple[Tensor, Tensor | None]:
    """`forward`'s map alone: (y, gates) from `stats`, with the bits that `forward` gave."""

def backward(saved: Saved, grad: Tensor, needs: tuple[bool, ...], /) -> tuple[Tensor, ...]:
    """Return the gradients of (x, weight, bias, residual), None for those not needed.

    The values of weight and bias are not read: they give their gradients' dtype. Only an
    activation without gates needs the residual. x may be None unless that, batch statistics or the
    weight's gradient needs it. With no activation and no mask, the residual's gradient is `grad`
    itself. gather is called exactly once with batch_stats, whatever is needed; the gradients of
    weight and bias are this rank's own.

    With a slope, `needs` and the result have a fifth item, in the dtype of `stats`. The fusion does
    not add last, since that changes nothing that backward does for the layer.
    """

def backward_over(saved: Saved, grad: Tensor, needs: tuple[bool, ...], /) -> tuple[Tensor, ...]:
    """`backward`, which may write the gradient of x over `grad`."""

def pool(
    call: Call, stats: Tensor, size: int, padding: int, y: Tensor, taps: Tensor | None, /
) -> None:
    """Fill y with a max-pool, of stride 2, over what `apply` would give.

    x, y and the uint8 `taps` are all contiguous or all channels-last. `taps` gets each maximum's
    place in its window. csrc/pool_problem.h lists the windows and the activations.
    """

def unpool(grad: Tensor, taps: Tensor, size: int, padding: int, full_grad: Tensor, /) -> None:
    """Fill `full_grad` with the gradient of the pool's input."""

def copy(source: Tensor, target: Tensor, /) -> None:
    """`target.copy_(source)` without autograd, quicker between contiguous and channels-last."""

def gate_bytes(like: Tensor, outer: int, channels: int, inner: int, /) -> int:
    """The length of `gates` for an input of these sizes, with the dtype and device of `like`."""

def instruction_sets() -> list[str]:
    """The CPU builds that this processor can run, best first."""

def instruction_set() -> str:
    """The CPU build in use."""

def use_instruction_set(name: str) -> None:
    """Switch the CPU build, for tests and benchmarks."""

def cpu_plan(
    outer: int,
    channels: int,
    inner: int,
    element_bytes: int,
    threads: int,
    sums: bool = True,
) -> dict[str, int | list[tuple[int, int, int, int]]]:
    """The plan of a plain CPU forward. "shares" has each worker's channel range, then row range."""

def force_cuda_plan(
    schedule: Literal["auto", "block", "cluster", "grid", "stream"] = "auto",
    **settings: int,
) -> None:
    """Override the planner, for tests and tuning. Values are clamped to what the device can run.

    The settings are the fields of `Overrides` in csrc/cuda/plan.h.
    """

def cuda_plan(
    outer: int,
    channels: int,
    inner: int,
    element_bytes: int,
    backward: bool = False,
    residual: bool = False,
    device: str = "current",
    masked: bool = False,
) -> dict[str, int | float | str]:
    """The plan of a training call. `device` may name a card of csrc/cuda/cards.h, as "A100"."""

def cuda_cost_function(
    outer: int,
    channels: int,
    inner: int,
    element_bytes: int,
    backward: bool = False,
    residual: bool = False,
    device: str = "current",
    masked: bool = False,
) -> Callable[[list[float]], float]:
    """The cost of that plan, as a function of the numbers in csrc/cuda/cost.h, in their order."""
