"""The one choice of a route for each call. docs/compatibility.md has it as a table."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.overrides import handle_torch_function

from . import _native, moments
from ._native import lacking
from ._torch import state
from ._torch.compiler import unguarded
from ._torch.state import has_duals, is_observed
from .activations import add_and_activate, add_residual
from .call import (
    IDENTITY,
    PLAIN,
    Call,
    EagerFusion,
    Fusion,
    needs_grad,
    residual_fuses,
    values_per_channel,
)
from .checks import check_fusion, checked
from .routes import extras, formula, kernels, library, operators, primitives, standard

Route = Callable[[Call], Tensor]


def run(call: Call) -> Tensor:
    """Run one batch norm. The first branch is the eager path, where each 0.1 us counts."""
    x, weight, bias, residual, mask, mean, variance, _, _, _, _, _, fusion, _ = call
    if type(fusion) is EagerFusion:
        return _run_eager_fusion(call, fusion)
    plain = (
        (type(x) is Tensor or type(x) is Parameter)
        and (type(weight) is Parameter or weight is None or type(weight) is Tensor)
        and (type(bias) is Parameter or bias is None or type(bias) is Tensor)
        and (type(mean) is Tensor or mean is None or type(mean) is Parameter)
        and (type(variance) is Tensor or variance is None or type(variance) is Parameter)
        and (residual is None or type(residual) is Tensor or type(residual) is Parameter)
        and (mask is None or type(mask) is Tensor or type(mask) is Parameter)
        and (x.is_cpu or x.is_cuda)
    )
    if is_dynamo_compiling():
        # Each global that Dynamo reads on the way here is a guard to check on every call.
        if plain and (revision := _revision()) and not has_duals():
            return _compiled_batch_norm(revision, *library.flatten(call))
        call = checked(call)
        return _through_torch(call)(call)
    if plain and not is_observed() and not (lacking and x.device in lacking):
        return _on_kernels(call)
    if torch.jit.is_tracing():
        with warnings.catch_warnings():
            # The sizes that are read choose between equivalent graphs, or raise.
            warnings.simplefilter("ignore", torch.jit.TracerWarning)
            call = checked(call)
            return _through_torch(call)(call)
    call = checked(call)
    return _choose(call, plain)(call)


def suits_kernels(call: Call) -> bool:
    """Whether the call's tensors are plain, and on a device that has kernels."""
    for tensor in call.tensors:
        if type(tensor) not in PLAIN:
            return False
    x = call.x
    return x is not None and (x.is_cpu or x.is_cuda) and not (lacking and x.device in lacking)


def _run_eager_fusion(call: Call, fusion: EagerFusion) -> Tensor:
    x, slope, residual = call.x, fusion.slope, call.residual
    is_eager = not (is_dynamo_compiling() or is_observed())
    fuses = is_eager and type(slope) in PLAIN and suits_kernels(call) and x.dim() >= 2
    if fuses and (slope is None or slope.shape in ((), (1,), (x.size(1),))):
        with contextlib.suppress(_native.Refused, _native.Unavailable):
            return extras.run(call)
    if not torch.jit.is_tracing():  # sizes are tensors then, and comparing them would warn
        check_fusion(call)
    before, after = (None, residual) if fusion.adds_last else (residual, None)
    fused = Fusion(fusion.activation, fusion.parameter) if slope is None else IDENTITY
    y = run(call._replace(residual=before, fusion=fused))
    if slope is not None:
        y = add_and_activate(y, fusion, None, call.mask)
    return add_residual(y, after, call.mask)


def _choose(call: Call, plain: bool) -> Route:
    """For a call that torch is watching, or whose tensors are not plain."""
    if state.is_recording() or not _native.serves(call.x.device):
        return _through_torch(call)
    if state.is_transformed():
        cumulative = call.momentum is None and call.counter is not None
        writable = operators.can_update(call) or not call.batch_stats
        if plain and writable and primitives.can_serve(call, not cumulative):
            return _on_operators(call, _transformed)
        return formula.run
    if not plain:
        return _through_subclass if _has_ordinary_memory(call) else _through_torch(call)
    if call.gather is not None:
        return _past_dispatch_modes
    return _on_operators(call, operators.run)


def _through_torch(call: Call) -> Route:
    # Stock's operator is silently wrong under some nests of transforms.
    return standard.run if standard.accepts(call) and not state.is_transformed() else formula.run


def _on_operators(call: Call, route: Route) -> Route:
    if call.x.numel() == 0:
        return formula.run
    return route if residual_fuses(call) else lambda call: _unfused(call, route)


def _transformed(call: Call) -> Tensor:
    if call.fusion.activation in primitives.FUSED:
        return primitives.forward(call)
    return add_and_activate(
        primitives.forward(call._replace(fusion=IDENTITY)), call.fusion, None, call.mask
    )


def _unfused(call: Call, route: Route) -> Tensor:
    z = route(call._replace(residual=None, fusion=IDENTITY))
    return add_and_activate(z, call.fusion, call.residual, call.mask)


def _on_kernels(call: Call) -> Tensor:
    try:
        return kernels.run(call)
    except (_native.Refused, _native.Unavailable) as error:
        # Without its traceback, which would tie this frame's tensors into a cycle.
        failure = error.with_traceback(None)
    return _recover(call, failure)


def _recover(given: Call, failure: RuntimeError) -> Tensor:
    """Explain why the kernels refused a call, or serve it another way."""
    call = checked(given)
    if isinstance(failure, _native.Unavailable):
        _native.give_up(call.x.device, failure)
        return _through_torch(call)(call)
    if call is not given:
        return _on_kernels(call)
    if call.counter is not None and not operators.can_count(call):
        # `model.type(dtype)` casts the counter too, and stock counts wherever it lies.
        counter = call.counter.to(call.x.device, torch.int64)
        y = _on_kernels(call._replace(counter=counter))
        call.counter.copy_(counter)
        return y
    if not residual_fuses(call):
        return _unfused(call, _on_kernels)
    statistics = (call.running_mean, call.running_var)
    if (
        call.x.dim() < 2
        or any(each is not None and each.requires_grad for each in statistics)  # under no_grad
        or not _has_ordinary_memory(call)  # a tensor that has outlived its torch.func transform
    ):
        return formula.run(call)
    raise failure


def _has_ordinary_memory(call: Call) -> bool:
    return all(
        state.has_ordinary_memory(each) and state.has_storage(each)
        for each in call
        if isinstance(each, Tensor)
    )


def _through_subclass(call: Call) -> Tensor:
    """A subclass that only defines `__torch_function__` sees the whole call as one function."""
    if is_observed():
        return _through_torch(call)(call)
    if torch.overrides.has_torch_function(call):
        return handle_torch_function(bnext_batch_norm, call, *call)
    return _on_kernels(call)


def bnext_batch_norm(*fields: Any) -> Tensor:
    return _on_kernels(Call(*fields))


def _past_dispatch_modes(call: Call) -> Tensor:
    """One rank alone may be under a mode, and it must exchange what the others do."""
    with state.without_modes():
        return formula.run(call) if is_observed() else _on_kernels(call)


def batch_moments(x: Tensor, mask: Tensor | None) -> moments.Moments:
    """Of an input that is not empty, without autograd."""
    eps = 1e-30  # too small to cost the variance any digits
    call = Call(x, mask=mask, batch_stats=True, eps=eps)
    if values_per_channel(x) == 1 or is_observed():
        return moments.of_batch(x, mask)
    if not (_native.serves(checked(call).x.device) and _has_ordinary_memory(call)):
        return moments.of_batch(x, mask)
    return moments.from_stats(_native.kernels.statistics(call), eps)


@unguarded
def _revision() -> str:
    """Empty where an export or a transform must see torch's own operators."""
    return "" if state.is_exporting() or state.is_transformed() else library.REVISION


@library.composite("batch_norm")
def _compiled_batch_norm(call: Call) -> Tensor:
    """Dynamo records this as one operator, and it is expanded afterwards.

    Tracing the Python would leave four times as many guards to check on every call.
    """
    call = checked(call)
    if (call.batch_stats or needs_grad(call)) and _native.serves(call.x.device):
        return _on_operators(call, operators.run_compiled)(call)
    return _through_torch(call)(call)  # compilers fold inference into the convolution
