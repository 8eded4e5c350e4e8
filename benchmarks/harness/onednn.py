"""oneDNN's own batch normalisation, which torch does not call for ordinary tensors.

It goes through the C interface of oneDNN 3, so nothing needs compiling. The constants are those of
dnnl_types.h.
"""

import ctypes
import os
import weakref
from collections.abc import Callable
from ctypes import byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint, c_void_p
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from bnext.benchmark.peers import Peer, make_layer
from bnext.benchmark.workload import Inputs, Workload

SCOPE = "trains plain and relu on the CPU, in fp32 and bf16, with no mask and gradient=same"

CPU, IN_ORDER = 1, 1
FORWARD_TRAINING, BACKWARD = 64, 128
SCALE_AND_SHIFT, FUSE_RELU = 0x2 | 0x4, 0x8
QUERY_IMPLEMENTATION, QUERY_WORKSPACE = 8, 135
DATA_TYPES = {torch.bfloat16: 2, torch.float32: 3}
ARGUMENTS = {
    "x": 1, "y": 17, "mean": 49, "variance": 50, "weight": 51, "bias": 52, "gates": 64,
    "grad_x": 129, "grad": 145, "grad_weight": 255, "grad_bias": 256,
}  # fmt: skip


class Version(ctypes.Structure):
    _fields_ = (("major", c_int), ("minor", c_int), ("patch", c_int))


class Argument(ctypes.Structure):
    _fields_ = (("role", c_int), ("memory", c_void_p))


def supports(workload: Workload, device: str) -> bool:
    usual = (device, workload.mode, workload.masked, workload.gradient) == (
        "cpu",
        "train",
        False,
        "same",
    )
    return usual and workload.fusion in ("plain", "relu") and workload.dtype in ("fp32", "bf16")


@cache
def library() -> ctypes.CDLL:
    path = os.environ.get("ONEDNN_LIBRARY", "libdnnl.so.3")
    try:
        dnnl = ctypes.CDLL(path)
    except OSError as error:
        raise SystemExit(
            f"{error}. Set ONEDNN_LIBRARY to the path of libdnnl.so.3, and LD_PRELOAD to that of "
            "the libstdc++.so.6 beside it if the system's is too old."
        ) from None
    # Idle threads spin, so a second pool would take the cores from whichever peer runs next. The
    # loader gives oneDNN the runtime that torch has loaded, provided that both name the same one.
    if _openmp(dnnl) is None or _openmp(dnnl) != _openmp(ctypes.CDLL(torch._C.__file__)):
        raise SystemExit(f"{path} does not use torch's OpenMP runtime: take a build for libgomp")
    dnnl.dnnl_version.restype = ctypes.POINTER(Version)
    dnnl.dnnl_status2str.restype = c_char_p
    dnnl.dnnl_primitive_desc_query_md.restype = c_void_p
    dnnl.dnnl_memory_desc_get_size.restype = c_size_t
    if dnnl.dnnl_version().contents.major != 3:
        raise SystemExit(f"{path} is not oneDNN 3")
    return dnnl


def _openmp(shared_object: ctypes.CDLL) -> int | None:
    """An address inside the OpenMP runtime that it is linked to."""
    return ctypes.cast(getattr(shared_object, "omp_get_max_threads", c_void_p()), c_void_p).value


def version() -> str:
    found = library().dnnl_version().contents
    return f"{found.major}.{found.minor}.{found.patch}"


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise RuntimeError(f"{name}: {library().dnnl_status2str(status).decode()}")


@cache
def _engine_and_stream() -> tuple[c_void_p, c_void_p]:
    engine, stream = c_void_p(), c_void_p()
    _call("dnnl_engine_create", byref(engine), CPU, c_size_t(0))
    _call("dnnl_stream_create", byref(stream), engine, IN_ORDER)
    return engine, stream


class OneDnn(Peer):
    """The bare primitives: no autograd and no running statistics, which favours this peer.

    Like the other peers, it gets a new output and a new input gradient from torch at each step.
    It holds one set of saved statistics, so each backward must follow its own forward.
    """

    # Its long float32 sums miss bnext's tolerance in channels_last.
    ALLOWED_ERROR = 1e-3

    def __init__(self, workload: Workload, device: str) -> None:
        super().__init__(workload, device)
        if not supports(workload, device):
            raise ValueError(f"the onednn peer {SCOPE}")
        layer = make_layer(nn, workload, device)
        self.parameters = [layer.weight, layer.bias]
        vectors = ("mean", "variance", "grad_weight", "grad_bias")
        self.held = {name: torch.empty_like(layer.weight) for name in vectors}
        self.held |= {"weight": layer.weight, "bias": layer.bias}
        self.engine, self.stream = _engine_and_stream()

        data, vector = self._describe(Inputs(workload, device).x), self._describe(layer.weight)
        descriptions = dict.fromkeys(["x", "y", "grad", "grad_x"], data)
        descriptions |= dict.fromkeys(self.held, vector)
        flags = SCALE_AND_SHIFT | (FUSE_RELU if workload.activation else 0)
        settings = c_float(layer.eps), c_uint(flags)
        forward = self._create(
            "primitive_desc", "batch_normalization_forward_primitive_desc_create",
            self.engine, FORWARD_TRAINING, data, data, *settings, None,
        )  # fmt: skip
        backward = self._create(
            "primitive_desc", "batch_normalization_backward_primitive_desc_create",
            self.engine, BACKWARD, data, data, data, *settings, forward, None,
        )  # fmt: skip
        gates = c_void_p(library().dnnl_primitive_desc_query_md(forward, QUERY_WORKSPACE, 0))
        if size := library().dnnl_memory_desc_get_size(gates):
            descriptions["gates"], self.held["gates"] = gates, torch.empty(size, dtype=torch.uint8)

        self.memories = {
            name: self._create("memory", "memory_create", description, self.engine, None)
            for name, description in descriptions.items()
        }
        self._bind(**self.held)
        self.implementations: list[str] = []
        """oneDNN's names for the code that it chose. One that starts with "ref" is not tuned."""
        self.run_forward = self._primitive(forward, "x y mean variance weight bias gates")
        self.run_backward = self._primitive(
            backward, "x grad mean variance weight gates grad_x grad_weight grad_bias"
        )

    def forward(self, inputs: Inputs) -> Tensor:
        y = torch.empty_like(inputs.x)
        self._bind(x=inputs.x, y=y)
        self.run_forward()
        return y

    def backward(self, inputs: Inputs, y: Tensor) -> tuple[Tensor, ...]:
        assert inputs.grad is not None
        grad_x = torch.empty_like(y)
        self._bind(grad=inputs.grad, grad_x=grad_x)
        self.run_backward()
        return grad_x, self.held["grad_weight"], self.held["grad_bias"]

    def _create(self, kind: str, function: str, *arguments: Any) -> c_void_p:
        """A oneDNN object that lives as long as this peer."""
        handle = c_void_p()
        _call(f"dnnl_{function}", byref(handle), *arguments)
        weakref.finalize(self, _call, f"dnnl_{kind}_destroy", handle)
        return handle

    def _describe(self, tensor: Tensor) -> c_void_p:
        sizes, strides = (c_int64 * 12)(*tensor.shape), (c_int64 * 12)(*tensor.stride())
        return self._create(
            "memory_desc", "memory_desc_create_with_strides",
            tensor.dim(), sizes, DATA_TYPES[tensor.dtype], strides,
        )  # fmt: skip

    def _bind(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            _call("dnnl_memory_set_data_handle", self.memories[name], c_void_p(tensor.data_ptr()))

    def _primitive(self, description: c_void_p, names: str) -> Callable[[], None]:
        implementation = c_char_p()
        _call(
            "dnnl_primitive_desc_query", description, QUERY_IMPLEMENTATION, 0, byref(implementation)
        )
        self.implementations.append((implementation.value or b"").decode())
        primitive = self._create("primitive", "primitive_create", description)
        pairs = [(ARGUMENTS[n], self.memories[n]) for n in names.split() if n in self.memories]
        arguments = (Argument * len(pairs))(*(Argument(*pair) for pair in pairs))
        # On OpenMP the call returns when the work is done, so the stream needs no waiting for.
        return partial(
            _call, "dnnl_primitive_execute", primitive, self.stream, len(pairs), arguments
        )
