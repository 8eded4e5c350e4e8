"""Watches one run of a model, to find the batch norms that are a linear layer's only reader."""

import contextlib
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .._torch.trees import tensors_in
from .conversion import is_layer, reason_to_leave
from .frozen import form_of
from .known import ALLOCATING, is_watched

_METADATA = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__),
}


class Dataflow(TorchFunctionMode):
    """A context around the run.

    A source is a convolution or a linear layer. A module is spoiled once anything but its partner
    has read its parameters or, for a source, its output.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.sources = [module for module in model.modules() if _is_source(module)]
        self.layers = dict.fromkeys(filter(_is_foldable, model.modules()))
        self.owners = WeakIdKeyDictionary()
        self.outputs: list[tuple[weakref.ref[Tensor], nn.Module]] = []
        self.partners: dict[nn.Module, set[nn.Module | None]] = defaultdict(set)
        self.spoiled: set[nn.Module] = set()
        self.called_with_extras: set[nn.Module] = set()
        self.running: list[nn.Module] = []
        self.hooks = contextlib.ExitStack()

        holders = Counter(id(tensor) for module in model.modules() for tensor in _state(module))
        for module in (*self.sources, *self.layers):
            for tensor in _state(module):
                self.owners[tensor] = module
                if holders[id(tensor)] > 1:
                    self.spoiled.add(module)

    def __enter__(self) -> "Dataflow":
        for module in (*self.sources, *self.layers):
            self.hooks.enter_context(module.register_forward_pre_hook(self.begin, with_kwargs=True))
            self.hooks.enter_context(module.register_forward_hook(self.end, always_call=True))
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.hooks.close()

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not self.running and function not in _METADATA:
            self.read((args, kwargs))
        return function(*args, **(kwargs or {}))

    def read(self, values: Any) -> None:
        for value in tensors_in(values):
            if value in self.owners:
                self.spoiled.add(self.owners[value])

    def begin(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.running.append(module)
        if module not in self.layers:
            return self.read((args, kwargs))
        x, *extras = *args, *kwargs.values()
        source: Any = self.owners.get(x) if args else None
        source = source if _is_output(x, source) else None
        if form_of(module) and x.dim() != 4:  # a frozen layer would broadcast it
            source = None
        self.read(extras if source else (args, kwargs))
        self.partners[module].add(source)
        if source:
            self.partners[source].add(module)
        if extras:
            self.called_with_extras.add(module)

    def end(self, module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor) and module not in self.layers:
            self.owners[output] = module
            self.outputs.append((weakref.ref(output), module))
        self.running.pop()

    def exclusive_pairs(self) -> Iterator[tuple[nn.Module, nn.Module]]:
        """Ask while the model's result is alive: an output that outlives the run has a reader."""
        spoiled = self.spoiled | {source for output, source in self.outputs if output() is not None}
        for layer in self.layers:
            if len(self.partners[layer]) == 1:
                (source,) = self.partners[layer]
                if source and self.partners[source] == {layer} and not {source, layer} & spoiled:
                    yield source, layer


def _state(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def _is_source(module: nn.Module) -> bool:
    cls = type(module)
    same_padding = (cls.__module__, cls.__name__) == ("timm.layers.conv2d_same", "Conv2dSame")
    return (cls in ALLOCATING or same_padding) and not is_watched(module)


def _is_foldable(module: nn.Module) -> bool:
    return (
        is_layer(module)
        and not parametrize.is_parametrized(module)
        and (
            reason_to_leave(module, sync=False) is None
            or reason_to_leave(module, sync=True) is None
        )
        and not is_watched(module)
        and not (module.training and isinstance(module, _BatchNorm))
        and module.running_mean is not None
        and module.running_var is not None
    )


def _is_output(x: Tensor, source: Any) -> bool:
    """Whether x is the source's output, with its channels on the axis that batch norm takes."""
    if source is None or is_layer(source) or isinstance(x, nn.Parameter):
        return False
    return x.dim() == source.weight.dim()
