"""The plain and synchronised layers inside DistributedDataParallel and FSDP."""

import copy
import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import bnext
from bnext import _native

CHANNELS = 5


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    with Ranks(2, tmp_path_factory.mktemp("ranks")) as ranks:
        yield ranks


class CalledTwice(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.linear = nn.Linear(3, CHANNELS, bias=False)
        self.norm = bnext.BatchNormAct(kind(CHANNELS, momentum=None), "tanh")

    def forward(self, x):
        y = self.norm(self.linear(x))
        return self.norm(y, residual=y)


def model_twins(kind, device="cpu"):
    ours, stock = CalledTwice(kind), CalledTwice(nn.BatchNorm1d)
    stock.load_state_dict(ours.state_dict())
    return ours.to(device, torch.float64), stock.to(device, torch.float64)


def train(model, batches):
    """The loss calls the model twice, and DDP rewrites the buffers in between."""
    optimiser = torch.optim.SGD(model.parameters(), lr=0.3)
    for x in batches:
        optimiser.zero_grad()
        (model(x).square().mean() + model(x.cos()).mean()).backward()
        optimiser.step()


def data_parallel(rank, synchronised, device="cpu"):
    size = dist.get_world_size()
    ours, stock = model_twins(bnext.SyncBatchNorm if synchronised else bnext.BatchNorm1d, device)
    batches = torch.randn(3, 4 * size, 3, dtype=torch.float64).to(device)
    train(stock, batches)
    train(DistributedDataParallel(ours), batches.chunk(size, 1)[rank] if synchronised else batches)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


@pytest.mark.parametrize("synchronised", [True, False])
def test_distributed_data_parallel(two, synchronised):
    two.run(data_parallel, synchronised)


def compiled_data_parallel(rank):
    """Small buckets make the compiler split the graph between the layers."""
    ours, stock = (
        nn.Sequential(one, nn.Linear(CHANNELS, 3, dtype=torch.float64), two)
        for one, two in zip(
            model_twins(bnext.BatchNorm1d), model_twins(bnext.BatchNorm1d), strict=True
        )
    )
    stock.load_state_dict(ours.state_dict())
    batches = torch.randn(2, 8, 3, dtype=torch.float64)
    with mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 64):
        wrapped = DistributedDataParallel(ours, bucket_cap_mb=1e-4)
        train(torch.compile(wrapped, backend="aot_eager"), batches)
    train(stock, batches)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


def test_compiled_distributed_data_parallel(tmp_path):
    with Ranks(1, tmp_path) as ranks:
        ranks.run(compiled_data_parallel)


def fully_sharded(rank, version):
    """Parameters and input are bfloat16, the buffers stay float32, and stock refuses that."""
    ours, stock = (model.float() for model in model_twins(bnext.BatchNorm1d))
    if version == 1:
        precision = fsdp.MixedPrecision(torch.bfloat16, _module_classes_to_ignore=())
        model = fsdp.FullyShardedDataParallel(
            ours, mixed_precision=precision, device_id=torch.device("cpu"), use_orig_params=True
        )
    else:
        precision = fsdp.MixedPrecisionPolicy(torch.bfloat16)
        model = fsdp.fully_shard(ours, mesh=init_device_mesh("cpu", (2,)), mp_policy=precision)
    batches = torch.randn(2, 64, 3)
    train(model, batches)
    train(stock, batches)
    y = model(batches[0])
    assert y.dtype == torch.bfloat16 and y.grad_fn.name() == "BatchNormFunctionBackward"
    torch.testing.assert_close(y.float(), stock(batches[0]), atol=0.05, rtol=0)
    torch.testing.assert_close(
        ours.norm.bn.running_var, stock.norm.bn.running_var, atol=0, rtol=0.02
    )


@pytest.mark.parametrize("version", [1, 2])
def test_fsdp_mixed_precision(two, version):
    two.run(fully_sharded, version)


def test_without_a_process_group_it_is_plain(device):
    ours, stock = model_twins(bnext.SyncBatchNorm, device)
    batches = torch.randn(2, 4, 3, dtype=torch.float64, device=device)
    train(ours, batches)
    train(stock, batches)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


def documented_example(rank):
    """The ranks already have their process group, and keep it."""
    page = (Path(__file__).parents[1] / "docs" / "distributed.md").read_text()
    (program,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    with (
        mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="2", LOCAL_RANK=str(rank)),
        mock.patch.object(torch.cuda, "device_count", return_value=0),
        mock.patch.multiple(
            dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT
        ),
    ):
        exec(program, names)
    (layer,) = (each for each in names["model"].modules() if isinstance(each, bnext.SyncBatchNorm))
    variances = bnext.sync.Gather(None, 2)(layer.running_var)
    assert layer.num_batches_tracked == 10 and torch.equal(*variances)


def test_documented_example(two):
    two.run(documented_example)


@mock.patch.object(bnext.saving.outputs, "SMALLEST", 0)
def saving_memory(rank, wrapper):
    def run(save_memory):
        model = bnext.convert(copy.deepcopy(stock), save_memory=save_memory)
        if wrapper == "ddp":
            model = DistributedDataParallel(model)
        else:
            for part in (*model, model):
                fsdp.fully_shard(part, mesh=init_device_mesh("cpu", (2,)))
        train(model, batches)
        return model(batches[0])

    units = (nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.SiLU()) for _ in range(3))
    stock, batches = nn.Sequential(*units), torch.randn(2, 2, 8, 3)[rank]
    with mock.patch.object(_native.kernels, "apply", wraps=_native.kernels.apply) as apply:
        torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)
    assert apply.call_count == 8


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_save_memory(two, wrapper):
    two.run(saving_memory, wrapper)
