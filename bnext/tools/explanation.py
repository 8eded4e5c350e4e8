"""`explain`: what each batch norm of a model runs as."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from tabulate import tabulate
from torch import Tensor, nn
from torch.nn.modules.instancenorm import _InstanceNorm

from .. import pools
from .._torch.trees import map_tensors, tensors_in
from ..call import EagerFusion, Fusion
from ..modules import SAVES_MEMORY, Synchronised, observers
from ..saving.footprint import kept_bytes
from .binding import bound_methods
from .conversion import is_layer, reason_to_leave, require_module, save_memory_in
from .eager import uncompiled
from .fuse.chain import OUR_FORWARDS
from .known import has_own_forward, is_watched, module_meaning
from .methods import block_method
from .readers import Read, Readers, Value


class Row(NamedTuple):
    layer: str
    kernel: str
    """"bnext", "bnext sync" or "stock"."""
    fused_with: str
    note: str


class Explanation(str):
    """The table as text, and the same as data."""

    rows: list[Row]
    fused_share: float | None = None
    """Of the elements that go from a batch norm, or its sum, into an activation that the kernels
    have: the share that was fused. None without inputs, or without such elements."""
    kept_bytes: int | None = None
    kept_bytes_saving_memory: int | None = None
    """What the forward pass keeps for backward, without and with `save_memory`. None without
    inputs, or if the model cannot run with gradients."""

    def __repr__(self) -> str:
        return str(self)


class _Run(NamedTuple):
    """One call of a layer on the kernels."""

    adds: bool
    activation: str | None
    elements: int
    adds_last: bool
    pools: bool = False

    def __str__(self) -> str:
        steps = ["add" * self.adds, self.activation]
        steps = steps[::-1] if self.adds_last else steps
        return " + ".join(filter(None, [*steps, "max_pool" * self.pools]))


def explain(model: nn.Module, *example_inputs: Any, **example_kwargs: Any) -> Explanation:
    """A table of the model's batch and instance norms: which run on bnext's kernels, or why not.

    Given inputs, it runs the model on them four times, in its present mode. It then also tells what
    each layer was fused with, or why not, and how much is kept for backward. Buffers, inputs and
    random generators are left as they were.
    """
    require_module(model)
    layers = {
        module: name or "(model)" for name, module in model.named_modules() if is_layer(module)
    }
    rows = [_static_row(name, layer) for layer, name in layers.items()]
    kept: list[int | None] = [None, None]
    share, ending = None, ". To see what is fused, pass inputs: explain(model, x)"
    if rows and (example_inputs or example_kwargs):
        with _observed() as runs:
            _run(model, example_inputs, example_kwargs)
        with _observed() as direct, Readers(model, list(layers)) as readers:
            _run(model, example_inputs, example_kwargs)
        fused_sums: dict[Value, bool] = defaultdict(bool)  # whether a layer took the activation too
        for layer in layers:
            for run, output in zip(runs[layer], readers.outputs[layer], strict=False):
                if run.adds:
                    fused_sums[output.whole_sum()] |= bool(run.activation)
        rows = [
            _row(row, runs[layer], readers.outputs[layer], fused_sums)
            for row, layer in zip(rows, layers, strict=True)
        ]
        total = readers.activated + _activated(direct)
        share = _activated(runs) / total if total else None
        ending = f", {sum(bool(row.fused_with) for row in rows)} fused"
        if share is not None:
            ending += f". Fused, of the activation elements that follow one: {share:.1%}"
        kept = [_kept(model, each, example_inputs, example_kwargs) for each in (False, True)]
        if kept[0] and kept[1] is not None:
            ending += f"\nKept for backward: {kept[0] / 1e6:,.1f} MB"
            if kept[1] != kept[0]:
                ending += f", or {kept[1] / 1e6:,.1f} MB with save_memory=True"
    table = tabulate(rows, ["layer", "kernel", "fused with", "note"], disable_numparse=True)
    ours = sum(row.kernel != "stock" for row in rows)
    kind = "norms" if any(isinstance(each, _InstanceNorm) for each in layers) else "batch norms"
    summary = f"{len(rows)} {kind}: {ours} on bnext's kernels{ending}"
    explanation = Explanation(f"{table}\n\n{summary}" if rows else "The model has no batch norm.")
    explanation.rows, explanation.fused_share = rows, share
    explanation.kept_bytes, explanation.kept_bytes_saving_memory = kept
    return explanation


@contextlib.contextmanager
def _observed() -> Iterator[dict[nn.Module, list[_Run]]]:
    runs: dict[nn.Module, list[_Run]] = defaultdict(list)

    def observe(
        layer: nn.Module, x: Tensor, fusion: Fusion | EagerFusion, residual: Tensor | None
    ) -> None:
        activation = None if fusion.activation == "identity" else fusion.activation
        adds_last = getattr(fusion, "adds_last", False)
        runs[layer].append(_Run(residual is not None, activation, x.numel(), adds_last))

    def observe_pool(layer: nn.Module) -> None:
        runs[layer][-1] = runs[layer][-1]._replace(pools=True)

    observers.append(observe)
    pools.observers.append(observe_pool)
    try:
        yield runs
    finally:
        observers.remove(observe)
        pools.observers.remove(observe_pool)


def _activated(runs: dict[nn.Module, list[_Run]]) -> int:
    return sum(run.elements for each in runs.values() for run in each if run.activation)


def _kept(
    model: nn.Module, saves: bool, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> int | None:
    before = {layer: SAVES_MEMORY in vars(layer) for layer in model.modules()}
    try:
        save_memory_in(before, saves)
        return kept_bytes(tensors_in(_run(model, args, kwargs, True)), model.parameters())
    except RuntimeError:  # code for inference may call .numpy() on an activation, for one
        return None
    finally:
        save_memory_in(before, False)
        save_memory_in(filter(before.get, before), True)


def _run(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], grad: bool = False
) -> Any:
    """The model gets copies of its buffers, so a graph that awaits backward stays valid too."""
    args, kwargs = map_tensors(Tensor.clone, (args, kwargs))
    devices = {tensor.device for tensor in model.parameters() if tensor.is_cuda}
    with contextlib.ExitStack() as stack:
        copies: dict[Tensor, Tensor] = {}
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                if not nn.parameter.is_lazy(buffer):
                    stack.callback(module._buffers.__setitem__, name, buffer)
                    module._buffers[name] = copies.setdefault(buffer, buffer.detach().clone())
        with (
            torch.set_grad_enabled(grad),
            torch.random.fork_rng(devices, device_type="cuda"),
            uncompiled(),
        ):
            return model(*args, **kwargs)


def _static_row(name: str, layer: nn.Module) -> Row:
    if isinstance(layer, Synchronised):
        return Row(name, "bnext sync", "", "")
    if type(layer).forward in OUR_FORWARDS or "forward" in bound_methods(layer):
        return Row(name, "bnext", "", "")
    return Row(name, "stock", "", reason_to_leave(layer, False) or "not converted")


def _row(row: Row, runs: list[_Run], outputs: list[Value], fused_sums: dict[Value, bool]) -> Row:
    if not runs:
        if row.kernel == "stock":
            return row
        if not outputs:
            return row._replace(note="not called on these inputs")
        return row._replace(kernel="stock", note="a patched function or this input needs stock's")
    row = row._replace(kernel="bnext") if row.kernel == "stock" else row
    notes = [
        _why_not_more(run, output, fused_sums)
        for run, output in zip(runs, outputs, strict=False)
        if not (run.activation or run.pools)
    ]
    fused_with, note = (
        "; ".join(filter(None, dict.fromkeys(map(str, each)))) for each in (runs, notes)
    )
    return row._replace(fused_with=fused_with, note=note)


def _why_not_more(run: _Run, value: Value, fused_sums: dict[Value, bool]) -> str:
    """Why a call took no activation."""
    subject = "its output"
    if run.adds and fused_sums[value.whole_sum()]:
        return ""
    if run.adds and value.reads and value.reads[0].sum:
        subject, value = "the sum", value.reads[0].sum.whole_sum()
    elif value.whole_sum() in fused_sums:
        return "the other batch norm of the sum took the addition"
    if not value.reads:
        return "" if run.adds else "nothing follows it"
    read = value.reads[0]
    if len(value.reads) > 1 and any(each.is_activation or each.sum for each in value.reads):
        names = ", ".join(dict.fromkeys(each.name for each in value.reads))
        return f"{subject} is read more than once: {names}"
    if not (read.is_activation or read.sum):
        return f"followed by {read.name}"
    return read.misfit or _obstacle(value, read)


def _obstacle(value: Value, read: Read) -> str:
    """What stands between a layer and a step that the kernels could have taken."""
    pairs = zip(value.stack, read.stack, strict=False)
    shared = next((i for i, (a, b) in enumerate(pairs) if a is not b), None)
    shared = min(len(value.stack), len(read.stack)) if shared is None else shared
    for module in (*value.stack[shared:], *read.stack[shared:]):
        if is_watched(module):
            return f"a {type(module).__name__} on the way has a hook or its own forward"
    if not shared:
        return f"the {read.name} after it is outside the model's modules"
    for block in value.stack[shared - 1 :]:
        if not is_layer(block) and not bound_methods(block):
            return _why_not_read(block)
    if len(read.stack) > shared and module_meaning(read.stack[shared]) is None:
        return f"the {read.name} after it is inside a {type(read.stack[shared]).__name__}"
    name = type(value.stack[shared - 1]).__name__
    return f"other code of {name} runs before the {read.name}, or its form is not one that is read"


def _why_not_read(block: nn.Module) -> str:
    cls = type(block)
    if has_own_forward(block):
        return f"the forward of its {cls.__name__} has been replaced"
    if hasattr(cls.forward, "__wrapped__") or block_method("forward", cls.forward) is None:
        return f"the source of {cls.__name__}.forward is missing, or cannot be rewritten"
    return f"its {cls.__name__} is not converted, or with fuse=False"
