"""Batch normalisation for PyTorch on fused CPU and CUDA kernels."""

from .containers import BatchNormAct, BatchNormActPool
from .functional import BatchNormFunction, batch_norm
from .instances import InstanceNorm1d, InstanceNorm2d, InstanceNorm3d
from .modules import BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm
from .tools.conversion import convert, revert
from .tools.explanation import explain
from .tools.folding import fold
from .tools.recalibration import recalibrate

__version__ = "0.1.0"

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "BatchNormAct",
    "BatchNormActPool",
    "BatchNormFunction",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "SyncBatchNorm",
    "batch_norm",
    "convert",
    "explain",
    "fold",
    "recalibrate",
    "revert",
]
