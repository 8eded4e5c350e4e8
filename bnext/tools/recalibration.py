"""`recalibrate`: running statistics from a whole data set."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from tqdm.auto import tqdm

from ..modules import SyncBatchNorm
from ..sync import count_ranks
from .conversion import reason_to_leave, require_module
from .eager import uncompiled
from .population import Population

Model = TypeVar("Model", bound=nn.Module)


def recalibrate(model: Model, batches: Iterable[Any], *, progress: bool = True) -> Model:
    """Replace the running statistics with those of all the values in `batches`. Returns the model.

    The model runs once over the data, in eval mode but with each batch norm using the batch's
    statistics, as in training. A layer's variance is that of all its inputs together, so it
    includes the variance between batches. If anything goes wrong, the model stays as it was.

    A SyncBatchNorm gets the statistics of its whole process group, and so does every layer under
    DistributedDataParallel. All those ranks must make this call, with any number of batches.

    Args:
        batches: inputs, (input, label) pairs, or dicts of keyword arguments. Tensors are moved to
            the model's device.
        progress: show a progress bar.
    """
    require_module(model)
    if isinstance(batches, Tensor):
        raise TypeError("batches is a tensor, expected an iterable of batches: try x.split(64)")
    network, group = _unwrap(model)
    watchers = [
        _Watcher(name or "the model", layer, group)
        for name, layer in network.named_modules()
        if isinstance(layer, _BatchNorm) and layer.track_running_stats
        if layer.running_mean is not None and layer.running_var is not None
    ]
    if not watchers:
        raise ValueError("the model has no batch norm that tracks running statistics")
    device = next(network.parameters(), watchers[0].mean).device
    ranks = _Ranks(watchers)
    bar = tqdm(batches, "recalibrate", unit="batch", disable=not progress or ranks.is_follower)

    with bar, torch.no_grad(), uncompiled(), _eval_mode(network), contextlib.ExitStack() as stack:
        for watcher in watchers:
            stack.enter_context(watcher.watching())
        count = ranks.run(bar, lambda batch: _feed(network, batch, device))
    if not count:
        raise ValueError("batches is empty, so there are no statistics to take")
    _store(watchers, count)
    return model


class _Watcher(TorchFunctionMode):
    """Collects one layer's inputs, and has it use batch statistics without touching its buffers."""

    def __init__(self, name: str, layer: Any, group: Any) -> None:
        super().__init__()
        if nn.parameter.is_lazy(layer.running_mean):
            raise ValueError(f"{name} is a lazy layer: run the model once, then recalibrate")
        self.name, self.layer = name, layer
        self.mean, self.variance = layer.running_mean, layer.running_var
        self.population = Population(self.mean)
        self.group = group
        self.synchronises = isinstance(layer, SyncBatchNorm | nn.SyncBatchNorm)
        if self.synchronises:
            self.group = layer.process_group or dist.group.WORLD
            self.group = self.group if count_ranks(self.group) > 1 else None
        self.in_step = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        layer = self.layer
        buffers = dict(layer.named_buffers(recurse=False, remove_duplicate=False))
        with contextlib.ExitStack() as hooks:
            hooks.callback(layer._buffers.update, buffers)
            layer._buffers.update({name: buffer.clone() for name, buffer in buffers.items()})
            if self.synchronises or reason_to_leave(layer, sync=True) is None:
                hooks.enter_context(layer.register_forward_pre_hook(self.see, with_kwargs=True))
            else:
                # A subclass may reshape its input first, or stay frozen: watch the operator.
                layer.train()
                for child in layer.children():
                    child.eval()
                hooks.enter_context(layer.register_forward_pre_hook(self.start))
                hooks.enter_context(layer.register_forward_hook(self.stop, always_call=True))
            yield

    def see(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x: Any = args[0] if args else kwargs.get("input", kwargs.get("x"))
        if not isinstance(x, Tensor):
            raise TypeError(f"{self.name} got a {type(x).__name__}, expected batches of tensors")
        layer._check_input_dim(x)
        if x.size(1) != self.mean.numel():
            raise RuntimeError(
                f"{self.name} has {self.mean.numel()} channels, its input {x.size(1)}"
            )
        self.population.observe(x, args[3] if len(args) > 3 else kwargs.get("mask"))
        # Without buffers a layer uses batch statistics, and in eval mode it does not synchronise.
        can_join = isinstance(layer, SyncBatchNorm) or (self.synchronises and not x.is_cpu)
        layer.training = self.in_step and can_join
        layer.running_mean = layer.running_var = None
        if x.numel() == x.size(1) and not layer.training:
            # One value has no statistics of its own, as in a loader's last batch.
            known = self.population.count > 1
            mean, variance = self.population.statistics() if known else (self.mean, self.variance)
            layer.running_mean, layer.running_var = mean.to(self.mean), variance.to(self.variance)

    def start(self, *_: Any) -> None:
        self.__enter__()

    def stop(self, *_: Any) -> None:
        self.__exit__(None, None, None)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.batch_norm and args[1] is self.layer.running_mean and kwargs["training"]:
            self.population.observe(args[0])
        return function(*args, **(kwargs or {}))


class _Ranks:
    """Keeps the ranks' collectives matched. A single process has no groups to match."""

    def __init__(self, watchers: list[_Watcher]) -> None:
        self.watchers = [watcher for watcher in watchers if watcher.group is not None]
        self.groups = {watcher.group: watcher.mean.device for watcher in self.watchers}
        self.is_follower = bool(self.groups) and dist.get_rank() != 0

    def run(self, batches: Iterable[Any], feed: Callable[[Any], None]) -> int:
        """Feed the batches and join the populations. Return the most batches that a rank had.

        Layers synchronise while every rank has a batch, and then go on alone.
        """
        together = any(watcher.synchronises for watcher in self.watchers)
        count, failure, feeding = 0, None, False
        try:
            for batch in batches:
                together = together and not self.largest(0)
                for watcher in self.watchers:
                    watcher.in_step = together
                feeding = True
                feed(batch)
                count, feeding = count + 1, False
        except Exception as error:
            if together and feeding:  # the others wait in some layer, and cannot be told
                raise
            failure = error
        if together:
            self.largest(1)
        if self.largest(failure is not None):
            raise failure or RuntimeError("another rank failed. No statistics changed.")
        for watcher in self.watchers:
            watcher.population.join(watcher.group)
        return self.largest(count)

    def largest(self, value: int) -> int:
        for group, device in self.groups.items():
            shared = torch.tensor(int(value), device=device)
            dist.all_reduce(shared, dist.ReduceOp.MAX, group)
            value = int(shared)
        return value


def _unwrap(model: Any) -> tuple[nn.Module, Any]:
    """The network under torch's wrappers, which copy buffers, and the group that trains it."""
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, DistributedDataParallel):
        return model.module, model.process_group
    return model.module if isinstance(model, DataParallel) else model, None


@contextlib.contextmanager
def _eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        yield
    finally:
        # Parents come first. A module's own train() may do more than set the flag.
        for module, training in modes.items():
            if module.training != training:
                module.train(training)
                module.training = training


def _feed(model: nn.Module, batch: Any, device: torch.device) -> None:
    if isinstance(batch, tuple | list):
        batch = batch[0]
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    batch = tree_map_only(Tensor, lambda tensor: tensor.to(device), batch)
    model(**batch) if isinstance(batch, dict) else model(batch)


@torch.no_grad()
def _store(watchers: list[_Watcher], batches: int) -> None:
    updates, unreached = [], []
    for watcher in watchers:
        if watcher.population.count < 2:
            unreached.append(watcher.name)
            continue
        mean, variance = watcher.population.statistics()
        mean, variance = mean.to(watcher.mean), variance.to(watcher.variance)
        if not (mean.isfinite().all() and variance.isfinite().all()):
            raise ValueError(
                f"the statistics of {watcher.name} are not finite in {mean.dtype}: check the "
                "batches for inf and NaN. No statistics changed."
            )
        updates.append((watcher, mean, variance))
    if not updates:
        raise ValueError("no layer saw two values per channel, which a variance needs")
    if unreached:
        warnings.warn(
            f"{', '.join(unreached)}: statistics kept, as these layers are frozen or did not see "
            "two values in eval mode",
            stacklevel=4,
        )
    for watcher, mean, variance in updates:
        watcher.mean.copy_(mean)
        watcher.variance.copy_(variance)
        if watcher.layer.num_batches_tracked is not None:
            watcher.layer.num_batches_tracked.fill_(batches)
