"""`explain`: what each batch norm of a model runs as."""

from typing import NamedTuple

from tabulate import tabulate
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ..containers import BatchNormAct
from ..modules import SyncBatchNorm
from .chain import LAYERS
from .classes import block_class, class_of, may_subclass, stock_class
from .conversion import is_layer, reason_to_leave, require_module
from .known import IDENTITY, activation_of, is_watched
from .rehearsal import Outcome, rehearse
from .rules import has_rule


class Row(NamedTuple):
    layer: str
    kernel: str
    """"bnext", "bnext sync" or "stock"."""
    fused_with: str
    note: str


class Explanation(str):
    """The table as text. `rows` has the same as data."""

    rows: list[Row]

    def __repr__(self) -> str:
        return str(self)


def explain(model: nn.Module) -> Explanation:
    """A table of the model's batch norms: what each is fused with, or why it is not.

    The model is not run. The table holds for its present hooks and train or eval mode, and for
    residuals that have the shape and dtype of the layer's output.
    """
    require_module(model)
    outcomes = rehearse(model)
    parents = {child: module for module in model.modules() for child in module.children()}
    rows = [
        _row(name or "(model)", layer, parents.get(layer), outcomes.get(layer, []))
        for name, layer in model.named_modules()
        if isinstance(layer, _BatchNorm)
    ]
    table = tabulate(rows, ["layer", "kernel", "fused with", "note"], disable_numparse=True)
    ours = sum(row.kernel != "stock" for row in rows)
    fused = sum(bool(row.fused_with) for row in rows)
    summary = f"{len(rows)} batch norms: {ours} on bnext's kernels, {fused} fused"
    explanation = Explanation(f"{table}\n\n{summary}" if rows else "The model has no batch norm.")
    explanation.rows = rows
    return explanation


def _row(name: str, layer: nn.Module, parent: nn.Module | None, outcomes: list[Outcome]) -> Row:
    if not is_layer(layer):
        return Row(name, "stock", "", reason_to_leave(layer, False) or "not converted")
    kernel = "bnext sync" if isinstance(layer, SyncBatchNorm) else "bnext"
    if isinstance(parent, BatchNormAct) and not (is_watched(layer) or is_watched(parent.act)):
        activation = activation_of(parent.act)
        fused = (activation[0],) if activation and activation != IDENTITY else ()
        outcomes = [Outcome(fused, "" if fused else f"followed by {type(parent.act).__name__}")]
    if not outcomes:
        return Row(name, kernel, "", _why_not_reached(layer, parent))
    fusions = dict.fromkeys(" + ".join(outcome.fused) for outcome in outcomes if outcome.fused)
    notes = dict.fromkeys(outcome.stopped_by for outcome in outcomes if outcome.stopped_by)
    note = "; ".join(notes) or ("" if fusions else "nothing to fuse it with")
    return Row(name, kernel, "; ".join(fusions), note)


def _why_not_reached(layer: nn.Module, parent: nn.Module | None) -> str:
    if is_watched(layer):
        return "it has a hook or its own forward"
    if type(layer) not in LAYERS:
        return f"{type(layer).__name__} is a subclass"
    if parent is None:
        return "nothing follows it"
    if isinstance(parent, nn.ModuleList | nn.ModuleDict):
        return f"it is called from a {type(parent).__name__}"
    cls = class_of(parent)
    stock = stock_class(cls)
    if "forward" in vars(parent):
        return f"the forward of its {cls.__name__} has been replaced"
    if cls is stock and block_class(stock) is not stock:
        return "not fused: convert with fuse=True"
    if not has_rule(stock):
        return f"{cls.__name__} has no rule: see bnext.add_rule"
    if not may_subclass(stock):
        return f"a subclass of {cls.__name__} might behave differently"
    return f"no plain call of it was found in the source of {cls.__name__}"
