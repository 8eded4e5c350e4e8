"""Batch normalisation for PyTorch on fused CPU and CUDA kernels."""

from .autograd import BatchNormFunction
from .containers import BatchNormAct
from .functional import batch_norm
from .modules import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm

__version__ = "0.1.0"

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "BatchNormAct",
    "BatchNormFunction",
    "SyncBatchNorm",
    "batch_norm",
]
