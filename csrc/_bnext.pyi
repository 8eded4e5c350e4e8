"""The compiled module. Private to bnext: it changes with the Python code that calls it."""

from collections.abc import Callable
from typing import Literal

from torch import Tensor

INTERFACE: int
"""Changes whenever this file does, so that a stale build is noticed at import."""

ACTIVATIONS: tuple[str, ...]
"""Names by activation code. Code 0, "identity", is no activation."""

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

def connect(
    empty_output: Callable[[Tensor, Tensor | None, Tensor | None], Tensor],
    shares_device: Callable[[], bool],
    empty_on_cpu: Callable[..., Tensor] | None,
    empty_on_cuda: Callable[..., Tensor] | None,
    current_card: Callable[[], int],
    fills_new_tensors: Callable[[], bool],
) -> None:
    """Supply what needs torch's Python state. Call it once, before anything else.

    empty_output(x, weight, bias) allocates y or dx, dense, for an x that is neither contiguous nor
    channels-last. shares_device() says whether collectives may be running beside our CUDA kernels.

    empty_on_cpu and empty_on_cuda take (sizes, strides, dtype), and allocate without the
    dispatcher, the latter on current_card(). They are passed over while fills_new_tensors() holds.
    """

def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    counter: Tensor | None,
    batch_stats: bool,
    momentum: float | None,
    eps: float,
    activation: int,
    activation_parameter: float,
    keep: int,
    gather: Callable[[Tensor], Tensor] | None,
    into_y: Tensor | None = None,
    /,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return (y, stats, gates). Tensors may have any strides, and x may be empty.

    With batch_stats, the running statistics are updated and `counter` (int64, one element) goes up
    by one, where they are given; a batch of under two values changes neither. momentum=None takes
    the cumulative average, which needs `counter`. Without batch_stats they are only read.

    keep=0 returns y alone. keep=1 adds `stats`, (len(STATS), C) in float32, or float64 for float64
    input. keep=2 also adds `gates` when relu or relu6 follows a residual: the slope of each
    element as one bit, in an order that only `backward` knows.

    gather(local) takes this rank's (fields, C) partial and returns every rank's, (ranks, fields,
    C). It is called exactly once with batch_stats, before anything is changed.

    into_y becomes y in place of a new tensor. It has y's strides, and overlaps no other argument.
    """

def backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
    stats: Tensor,
    gates: Tensor | None,
    batch_stats: bool,
    activation: int,
    activation_parameter: float,
    need_x: bool,
    need_weight: bool,
    need_bias: bool,
    need_residual: bool,
    gather: Callable[[Tensor], Tensor] | None,
    into_x: Tensor | None = None,
    into_residual: Tensor | None = None,
    /,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """Return the gradients of (x, weight, bias, residual), None for those not needed.

    The values of weight and bias are not read: they give their gradients' dtype. `residual` is
    needed only under an activation without `gates`. With no activation and no mask, the residual's
    gradient is `grad` itself. gather is called exactly once with batch_stats, whatever is needed;
    the gradients of weight and bias are this rank's own. into_x and into_residual are to their
    gradients what into_y is to y.
    """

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
