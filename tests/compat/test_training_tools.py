"""What wraps a training step: autocast, checkpoints, hooks on saved tensors, modes, threads."""

import functools
import re
import textwrap
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from backends import ROOT
from torch import nn
from torch.optim.swa_utils import update_bn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode
from twins import assert_same, images, ran_on_kernels, step, twins

import bnext


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, dtype):
    ours, stock = twins(device, dtype=torch.float32)
    x = images(device, dtype=torch.float32)
    with torch.autocast(device, dtype):
        actual, expected = ours(x), stock(x)
    assert ran_on_kernels(actual)
    torch.testing.assert_close(actual, expected, atol=0.06, rtol=0.03)
    actual.sum().backward()
    assert ours.last.weight.grad.dtype == ours.last.running_var.dtype == torch.float32


def test_autocast_with_a_float32_residual(device):
    x, skip = torch.randn(2, 4, 3, 5, device=device)
    ours, stock = bnext.BatchNorm1d(3, device=device), nn.BatchNorm1d(3, device=device)
    with torch.autocast(device, torch.bfloat16):
        actual, expected = ours(x.bfloat16(), "relu", skip), (stock(x.bfloat16()) + skip).relu()
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("outer", [True, False])
@pytest.mark.parametrize("inner", [True, False, None])
def test_checkpoints_update_as_stock(device, outer, inner):
    def run(model):
        block = (
            model if inner is None else functools.partial(checkpoint, model, use_reentrant=inner)
        )
        return step(model, x, run=functools.partial(checkpoint, block, use_reentrant=outer))

    x = images(device)
    assert_same(*map(run, twins(device, momentum=None)))


class Recomputed(torch.autograd.Function):
    """A checkpoint as other libraries and reversible blocks write it."""

    @staticmethod
    def forward(ctx, block, x):
        ctx.block, ctx.x = block, x.detach()
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.block(ctx.x.requires_grad_()).backward(grad)
        return None, ctx.x.grad


@pytest.mark.parametrize("skipped", [None, "tracking", "momentum"])
def test_a_hand_written_checkpoint_updates_as_stock(device, skipped):
    """Libraries make up for stock's two updates by switching the first one off."""

    def run(model):
        def block(x):
            for layer in model.modules():
                if isinstance(layer, nn.BatchNorm2d) and skipped == "tracking":
                    layer.track_running_stats = torch.is_grad_enabled()
                elif isinstance(layer, nn.BatchNorm2d) and skipped == "momentum":
                    layer.momentum = 0.1 * torch.is_grad_enabled()
            return model(x)

        return step(model, x, run=lambda x: Recomputed.apply(block, x))

    x = images(device)
    assert_same(*map(run, twins(device)))


@pytest.mark.parametrize("reentrant", [True, False])
def test_the_documented_recipe_updates_once(device, reentrant):
    page = (ROOT / "CHANGELOG.md").read_text()
    names = {}
    exec(
        textwrap.dedent(re.search(r"```python\n([^`]*def checkpoint_once[^`]*)```", page)[1]), names
    )
    ours, stock = twins(device, momentum=None)
    x = images(device)
    run = functools.partial(names["checkpoint_once"], ours, use_reentrant=reentrant)
    for _ in range(2):
        assert_same(step(ours, x, run=run), step(stock, x))


@pytest.mark.parametrize("reentrant", [None, True, False])
@pytest.mark.parametrize("kind", ["tensor", "module", "accumulated"])
def test_a_forward_in_a_backward_hook_is_counted(device, kind, reentrant):
    ours, stock = twins(device, momentum=None)
    x, hooked = images(device), nn.Linear(1, 1, device=device)

    def hook(*_):
        ours(x)

    if kind == "tensor":
        hooked.weight.register_hook(hook)
    elif kind == "module":
        hooked.register_full_backward_hook(hook)
    else:
        hooked.weight.register_post_accumulate_grad_hook(hook)
    run = functools.partial(checkpoint, hooked, use_reentrant=reentrant)
    (hooked if reentrant is None else run)(hooked.bias * 2).backward()
    stock(x)
    assert_same(ours.state_dict(), stock.state_dict())


def test_a_kept_loss_holds_no_statistics_after_its_last_backward(device):
    y = twins(device)[0](images(device))
    stats = weakref.ref(y.grad_fn.state[0])
    y.sum().backward(retain_graph=True)
    assert stats() is not None
    y.sum().backward()
    assert stats() is None
    with pytest.raises(RuntimeError, match="a second time"):
        y.sum().backward()


@pytest.mark.parametrize("saved", ["convolution", "mul"])
def test_selective_checkpoint(device, saved):
    def policy(context, operator, *args, **kwargs):
        saves = saved in str(operator)
        return CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE

    def run(model):
        contexts = functools.partial(create_selective_checkpoint_contexts, policy)
        run = functools.partial(checkpoint, model, use_reentrant=False, context_fn=contexts)
        return step(model, x, run=run)

    x = images(device)
    assert_same(*map(run, twins(device)))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_saved_tensor_hooks_that_change_strides(device, layout):
    ours, stock = twins(device)
    x = images(device).contiguous(memory_format=layout)

    def pack(tensor):
        return tensor.detach().cpu().transpose(0, -1).contiguous().transpose(0, -1)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor.to(device)):
        actual = step(ours, x)
    assert_same(actual, step(stock, x))


@pytest.mark.parametrize("training", [True, False])
def test_inference_mode(device, training):
    ours, stock = twins(device, training)
    with torch.inference_mode():
        x = images(device)
        assert_same(ours(x), stock(x))
    x = images(device)
    assert_same(step(ours, x), step(stock, x))


def test_update_bn(device):
    ours, stock = twins(device)
    batches = [images(device) for _ in range(3)]
    update_bn(batches, ours)
    update_bn(batches, stock)
    assert_same(ours.state_dict(), stock.state_dict())


def test_default_device_still_gets_the_kernels(device):
    ours, stock = twins(device)
    x = images(device)
    with torch.device("meta"):
        y = ours(x)
    assert ran_on_kernels(y)
    assert_same(y, stock(x))


def test_dispatch_mode(device):
    ours, stock = twins(device)
    x = images(device)
    with FlopCounterMode(display=False):
        actual = step(ours, x)
    assert_same(actual, step(stock, x))


def test_tensor_subclass_is_kept(device):
    class Tagged(torch.Tensor):
        pass

    ours, stock = twins(device)
    x = images(device).as_subclass(Tagged)
    y = ours(x)
    assert ran_on_kernels(y)
    assert type(y) is Tagged and type(ours.last.running_mean) is torch.Tensor
    assert_same(y, stock(x))


def test_python_threads(device):
    def train(pair):
        x = images(device, 8, 40)  # large enough for the kernels to release the GIL
        for _ in range(3):
            assert_same(step(pair[0], x), step(pair[1], x))
            with torch.no_grad():
                assert_same(shared(x), shared_stock(x))

    shared, shared_stock = twins(device, training=False)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(train, [twins(device) for _ in range(4)]))


def test_data_loader_workers():
    ours, stock = twins(training=False)
    batches = [images(batch=8, side=40) for _ in range(2)]
    ours.requires_grad_(False)(batches[0])  # the parent's thread pool exists before the fork
    loader = DataLoader(batches, batch_size=None, num_workers=2, collate_fn=ours, timeout=60)
    assert_same(list(loader), [stock(x) for x in batches])
