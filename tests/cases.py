"""A case describes one call. `check` builds it on a back end and compares it with the oracle."""

import os
import zlib
from dataclasses import dataclass, fields

import torch
from oracle import ACTIVATIONS, DIFFERENTIABLE, Call, assert_close, expected, per_channel

import bnext
from bnext.activations import resolve

DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
NATIVE_LAYOUTS = ("planar", "channels_last")
OTHER_LAYOUTS = ("reversed", "gapped", "expanded")
ELEMENT_TENSORS = ("x", "grad", "residual", "mask")
UNDER_ASAN = "asan" in os.environ.get("LD_PRELOAD", "")

# NaNs on both sides of every input, so that a stray read reaches the result. A multiple of 64 bytes
# in every dtype, which leaves the alignment to the case. AddressSanitizer has better guards.
GUARD = 0 if UNDER_ASAN else 64


@dataclass(frozen=True)
class Case:
    """A layout is one of the names above, or the axes from outermost to innermost."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    layout: str | tuple[int, ...] = "planar"
    training: bool = True
    activation: str | None = None
    residual: bool = False
    mask: str | None = None  # "random", "lengths", "none", "one" or "all" positions are valid
    grad_layout: str | tuple[int, ...] | None = None  # these three default to `layout`
    residual_layout: str | tuple[int, ...] | None = None
    mask_layout: str | tuple[int, ...] | None = None
    vector_layout: str = "planar"
    parameter_dtype: torch.dtype | None = None  # float32, or float64 for a float64 input
    buffer_dtype: torch.dtype | None = None  # that of the parameters
    absent: tuple[str, ...] = ()  # of "weight", "bias" and "buffers"
    needs: tuple[str, ...] = DIFFERENTIABLE
    misaligned: tuple[str, ...] = ()  # of ELEMENT_TENSORS, moved by `offset` elements
    offset: int = 1
    momentum: float = 0.3
    eps: float = 0.01  # large enough that leaving it out shows

    def __str__(self):
        """The shape, then whatever differs from the defaults."""

        def show(value):
            if isinstance(value, tuple):
                return ",".join(map(str, value))
            return str(value).removeprefix("torch.")

        words = ["x".join(map(str, self.shape))]
        for field in fields(self)[1:]:
            value = getattr(self, field.name)
            if value != field.default:
                words.append(f"{field.name}={show(value)}")
        return "-".join(words)


def lay_out(values, layout, offset=0):
    """Copy `values` into the middle of a guarded buffer, with the layout's strides."""
    if layout == "expanded":
        return lay_out(values[:1], "planar", offset).expand_as(values)
    axes = list(range(values.dim()))
    if layout == "channels_last":
        axes = [0, *axes[2:], *axes[1:2]]
    elif layout == "reversed":
        axes.reverse()
    elif isinstance(layout, tuple):
        axes = [axis for axis in layout if axis < values.dim()]
    gap = int(layout == "gapped")
    strides, span = [0] * values.dim(), 1 + gap
    for axis in reversed(axes):
        strides[axis] = span
        span *= max(values.shape[axis], 1) + gap
    fill = torch.nan if values.is_floating_point() else 1
    buffer = values.new_full((span + offset + 2 * GUARD,), fill)
    return buffer.as_strided(values.shape, strides, GUARD + offset).copy_(values)


def _mask(kind, uniform):
    """`uniform` holds one random number per position."""
    if kind == "random":
        return uniform < 0.6
    if kind == "lengths":  # padded on the left, so that a block's first values are not valid
        rows = uniform.reshape(len(uniform), -1)
        position = torch.linspace(1, 0, rows.shape[1] + 1, device=rows.device)[:-1]
        return (position - 0.5 / rows.shape[1] < rows[:, :1]).reshape(uniform.shape)
    mask = torch.full_like(uniform, kind == "all", dtype=torch.bool)
    if kind == "one":
        mask.view(-1)[uniform.argmax()] = True
    return mask


def build(case, device, x=None):
    """Draw the case's tensors. `x` replaces the input's values."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(str(case).encode()))
    precise = torch.promote_types(case.dtype, torch.float32)
    options = {"generator": generator, "device": device, "dtype": precise}
    channels = case.shape[1]

    def normal():
        return torch.randn(case.shape, **options)

    def between(low, high):
        return torch.rand(channels, **options) * (high - low) + low

    noise = normal()
    centre, spread = between(-3, 3), between(0.5, 2)
    if x is None:
        x = noise * per_channel(spread, noise) + per_channel(centre, noise)
    # A gradient with a mean, and correlated with x: otherwise the terms that the statistics add to
    # the input's gradient would shrink with the batch until they passed for rounding.
    grad = normal() + per_channel(between(0.3, 1), noise) + noise * per_channel(spread, noise) / 2
    elements = {"x": x.to(device), "grad": grad, "residual": normal() if case.residual else None}
    mask = None
    if case.mask:
        mask = _mask(case.mask, torch.rand(case.shape[:1] + case.shape[2:], **options))

    def element(name, values, layout):
        offset = case.offset if name in case.misaligned else 0
        return lay_out(values, layout, offset)

    if mask is not None:
        mask = element("mask", mask, case.mask_layout or "planar")
    for name, values in elements.items():
        if values is not None:
            layout = getattr(case, f"{name}_layout", None) or case.layout
            if mask is not None and layout != "expanded":
                values = torch.where(mask.unsqueeze(1), values, torch.nan)
            elements[name] = element(name, values.to(case.dtype), layout)

    def vector(name, values, dtype):
        if name in case.absent:
            return None
        return lay_out(values.to(dtype), case.vector_layout)

    parameter_dtype = case.parameter_dtype or precise
    buffer_dtype = case.buffer_dtype or parameter_dtype
    # Weights of both signs, and large enough to reach relu6's ceiling.
    weight = between(0.5, 3) * (between(-1, 3).sign())
    return Call(
        **elements,
        weight=vector("weight", weight, parameter_dtype),
        bias=vector("bias", between(-1, 2), parameter_dtype),
        running_mean=vector("buffers", centre + between(-1, 1), buffer_dtype),
        running_var=vector("buffers", spread.square() * between(0.5, 2), buffer_dtype),
        mask=mask,
        activation=case.activation,
        training=case.training,
        momentum=case.momentum,
        eps=case.eps,
    )


def forward(call):
    return bnext.batch_norm(
        call.x,
        call.running_mean,
        call.running_var,
        call.weight,
        call.bias,
        call.training,
        call.momentum,
        call.eps,
        activation=ACTIVATIONS[call.activation][0],
        residual=call.residual,
        mask=call.mask,
    )


def native_call(call, gather=None):
    """The call as the compiled module takes it, with a counter."""
    fields = {name: value for name, value in vars(call).items() if name in bnext.call.Call._fields}
    return bnext.call.Call(
        **fields,
        counter=torch.tensor(0, device=call.x.device),
        batch_stats=call.training,
        fusion=resolve(ACTIVATIONS[call.activation][0]),
        gather=gather,
    )


def run(call, needs=DIFFERENTIABLE):
    """Return what bnext gives, under the oracle's names."""
    leaves = {name: getattr(call, name) for name in needs if getattr(call, name) is not None}
    for leaf in leaves.values():
        leaf.requires_grad_()
    results = {"y": forward(call)}
    if leaves:
        gradients = torch.autograd.grad(results["y"], list(leaves.values()), call.grad)
        results |= {f"grad_{name}": value for name, value in zip(leaves, gradients, strict=True)}
    if call.running_mean is not None:
        results |= {"running_mean": call.running_mean, "running_var": call.running_var}
    return results


def _memory(tensor):
    """Every byte of the tensor's buffer, guards included."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def check_call(call, needs=DIFFERENTIABLE):
    """Compare everything that the call gives with the oracle, and return it."""
    reference = expected(call)
    written = ("running_mean", "running_var") if call.training else ()
    read_only = {
        name: _memory(value).clone()
        for name, value in vars(call).items()
        if torch.is_tensor(value) and name not in written
    }
    results = run(call, needs)
    for name, actual in results.items():
        source = getattr(call, "x" if name == "y" else name.removeprefix("grad_"))
        assert actual.dtype == source.dtype, name
        # A float32 input leaves float32 statistics, in buffers of any width, and the reverse.
        coarser = max(actual.dtype, torch.promote_types(call.x.dtype, torch.float32), key=_epsilon)
        assert_close(actual, reference[name], name, coarser)
        if call.mask is not None and name in ("y", "grad_x", "grad_residual"):
            assert not actual.masked_fill(call.mask.unsqueeze(1), 0).any(), f"{name} under the mask"
    for name, before in read_only.items():
        assert torch.equal(_memory(getattr(call, name)), before), f"{name} was written to"
    return results


def _epsilon(dtype):
    return torch.finfo(dtype).eps


def check(backend, case, x=None):
    return check_call(build(case, backend.device, x), case.needs)
