"""A layer's output as a recipe."""

import contextlib
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from .. import _native
from .._torch import compiler, graph, state
from ..call import Call, EagerFusion, Fusion, Saved

LONGEST_CHAIN = 5
"""Residual blocks are rebuilt one from another, and all of those are then held at once. So an
output that would make a longer chain is kept, and the next chain starts from it."""

SMALLEST = 256 << 10
"""Bytes. Rebuilding a smaller output would cost more host time than the layer has gained."""

_SAMPLES = 61

kept: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
"""The memory that the graph holds anyway."""
_outputs: weakref.WeakKeyDictionary[UntypedStorage, weakref.ref["Output"]] = (
    weakref.WeakKeyDictionary()
)


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor is an ordinary view of a storage."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_neg())
        and state.has_storage(tensor)
    )


def any_alive() -> bool:
    return bool(_outputs)


def is_worthwhile(call: Call) -> bool:
    """Whether to make an `Output` of the call's result."""
    return call.x.nbytes >= SMALLEST and all(
        each is None or is_plain(each) for each in (call.x, call.residual, call.mask)
    )


class View:
    """Where a tensor lies in its storage."""

    def __init__(self, tensor: Tensor) -> None:
        self.geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
        self.dtype = tensor.dtype

    def of(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device=storage.device).set_(storage, *self.geometry)


class Reader(View):
    """What a node holds in place of an output."""

    def __init__(self, output: "Output", tensor: Tensor) -> None:
        super().__init__(tensor)
        self.output = output
        self.shape = list(tensor.shape)
        output.readers += 1

    def pack(self, _: Tensor) -> "Reader":
        return self

    def unpack(self) -> Tensor:
        if torch.compiler.is_dynamo_compiling():  # for compiled autograd
            return _unpack_uncompiled(self)
        if self.output.edits():  # autograd leaves this check to whoever hooks a tensor
            raise _edited(f"a batch norm's output, of shape {self.shape},")
        return self.of(self.output.read())


_unpack_uncompiled = compiler.uncompiled(Reader.unpack)


class _Ingredient(View):
    """A tensor that an output is made from. It holds no memory until `secure`."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor)
        self.weak = weakref.ref(tensor.untyped_storage())
        self.edits = graph.edit_counter(tensor)
        self.output = Output.under(tensor)
        self.storage: UntypedStorage | None = None

    def is_kept(self) -> bool:
        storage = self.weak()
        return storage is not None and storage in kept

    def chain(self) -> int | None:
        """How many outputs must be rebuilt to get it. None if it would cost memory, or is lost."""
        if self.is_kept() and not self.edits():
            return 0
        return self.output.chain if self.output is not None and self.output.secure() else None

    def secure(self) -> None:
        if self.chain() == 0:
            self.storage, self.output = self.weak(), None
        elif self.output is not None:
            self.output.readers += 1

    def read(self) -> Tensor:
        if self.output is not None:
            return self.of(self.output.read())
        if self.edits() or self.storage is None:
            raise _edited("an input of a batch norm")
        return self.of(self.storage)


class Output:
    """An output and its recipe. The layer's node owns it, and so does each reader.

    `make(*tensors)` gives y again. The first is the layer's input, and `make` holds none of them.
    """

    def __init__(self, y: Tensor, make: Callable[..., Tensor], *tensors: Tensor | None) -> None:
        storage = y.untyped_storage()
        self.live, self.edits = weakref.ref(storage), graph.edit_counter(y)
        self.dtype, self.sample = y.dtype, _sample(y)
        self.make, self.device, self.arguments = make, y.device, range(len(tensors))
        self.ingredients = {i: _Ingredient(t) for i, t in enumerate(tensors) if t is not None}
        self.chain: int | None = None  # set by `secure`; 0 if it cannot be rebuilt
        self.readers = self.unread = 0
        self.rebuilt: tuple[UntypedStorage, object] | None = None  # and the stream that wrote it
        _outputs[storage] = weakref.ref(self)

    @staticmethod
    def of_layer(y: Tensor, call: Call, stats: Tensor) -> "Output":
        make = partial(_apply, call.fusion, stats, y.stride())
        return Output(y, make, call.x, call.residual, call.mask)

    @staticmethod
    def under(tensor: Tensor) -> "Output | None":
        """The output that a tensor is, or is a view of, if that is still as the layer left it."""
        reference = _outputs.get(tensor.untyped_storage())
        output = None if reference is None else reference()
        if output is None or output.edits() or tensor.dtype != output.dtype:
            return None
        return output if _sample(tensor) == output.sample else None

    def input_storage(self) -> UntypedStorage | None:
        """The memory of the layer's input, if the graph holds that."""
        x = self.ingredients.get(0)
        return x.weak() if x is not None and x.is_kept() else None

    def secure(self) -> bool:
        """Hold on to the ingredients, if that keeps nothing alive that the graph does not."""
        if self.chain is None:
            self.chain = 0
            chains = [each.chain() for each in self.ingredients.values()]
            if (
                None not in chains
                and (longest := max(filter(None, chains), default=0)) < LONGEST_CHAIN
            ):
                self.chain = longest + 1
                for each in self.ingredients.values():
                    each.secure()
            else:
                self.ingredients = {}
        return self.chain > 0

    def read(self) -> UntypedStorage:
        """The output's memory. It is rebuilt for the first reader, and let go with the last."""
        if (live := self.live()) is not None and not self.edits():
            return live
        stream = torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        if self.rebuilt is not None and self.rebuilt[1] == stream:
            storage = self.rebuilt[0]
        else:
            tensors = {index: each.read() for index, each in self.ingredients.items()}
            storage = self.make(*map(tensors.get, self.arguments)).untyped_storage()
            self.rebuilt, self.unread = (storage, stream), self.readers
            _ForgetsRebuilt(self).queue()
        self.unread -= 1
        if self.unread <= 0:
            self.rebuilt = None
        return storage


def _apply(
    fusion: Fusion | EagerFusion, stats: Tensor, strides: Any, x: Tensor, residual: Any, mask: Any
) -> Tensor:
    call = Call(x, residual=residual, mask=mask, fusion=fusion)
    return _native.kernels.apply(Saved(call, stats, None, strides), False)[0]


class _ForgetsRebuilt:
    """Some readers may not run. This dies with the backward pass, however that ends."""

    def __init__(self, output: Output) -> None:
        self.output = weakref.ref(output)

    def queue(self) -> None:
        with contextlib.suppress(RuntimeError):
            graph.at_end_of_backward(self)

    def __call__(self) -> None:
        pass

    def __del__(self) -> None:
        if (output := self.output()) is not None:
            output.rebuilt = None


def _sample(tensor: Tensor) -> list[float] | None:
    """Values from all over the storage, to notice writes through `.data`, which autograd misses.

    On a GPU, reading them would stall the host.
    """
    if not tensor.is_cpu:
        return None
    elements = tensor.untyped_storage().nbytes() // tensor.element_size()
    count = min(elements, _SAMPLES)
    step = max(elements // _SAMPLES - 1, 0) | 1
    return tensor.detach().as_strided([count], [step], 0).tolist()


def _edited(what: str) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {what} was edited after the forward pass had used it"
    )
