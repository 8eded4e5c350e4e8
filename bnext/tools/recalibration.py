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
from tqdm.auto import tqdm

from .._torch.trees import map_tensors
from ..modules import Synchronised
from ..sync import count_ranks
from .conversion import reason_to_leave, require_module
from .eager import uncompiled
from .population import Population, pooled

Model = TypeVar("Model", bound=nn.Module)


def recalibrate(model: Model, batches: Iterable[Any], *, progress: bool = True) -> Model:
    """Replace the running statistics with those of all the values in `batches`. Returns the model.

    The model runs once over the data, in eval mode but with each batch norm using the batch's
    statistics, as in training. A layer's variance is that of all its inputs together, so it
    includes the variance between batches. Layers with tied buffers count as one. A layer that the
    model's own `train()` keeps in eval mode stays frozen. If anything goes wrong, the model stays
    as it was.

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
    with torch.no_grad(), _modes_restored(network), contextlib.ExitStack() as undo:
        network.train()
        layers = {
            layer: name or "the model"
            for name, layer in network.named_modules()
            if isinstance(layer, _BatchNorm) and layer.track_running_stats
            if layer.running_mean is not None and layer.running_var is not None
        }
        if not layers:
            raise ValueError("the model has no batch norm that tracks running statistics")
        frozen = {layer: name for layer, name in layers.items() if not layer.training}
        if len(frozen) == len(layers):
            raise ValueError("the model's train() keeps every batch norm frozen")

        network.eval()
        watchers = [_Watcher(layers[each], each, group) for each in layers if each not in frozen]
        count = _observe(network, watchers, batches, progress)
        results = _statistics(watchers)
        if kept := [name for layer, name in layers.items() if layer not in results]:
            warnings.warn(
                f"{', '.join(kept)}: statistics kept, as these layers are frozen or did not see "
                "two values in eval mode",
                stacklevel=2,
            )
        # A change of mode may give a layer other buffers, so those of both modes get the result.
        _store(results, count, undo)
        network.train()
        _store(results, count, undo)
        undo.pop_all()
    return model


def _observe(
    network: nn.Module, watchers: list["_Watcher"], batches: Iterable[Any], progress: bool
) -> int:
    """Fill the watchers' populations, and return the number of batches."""
    device = next(network.parameters(), watchers[0].mean).device
    ranks, operators = _Ranks(watchers), _Operators()
    mode = contextlib.nullcontext() if all(each.is_known for each in watchers) else operators

    def feed(batch: Any) -> None:
        with mode:
            _feed(network, batch, device)

    bar = tqdm(batches, "recalibrate", unit="batch", disable=not progress or ranks.is_follower)
    with bar, uncompiled(), contextlib.ExitStack() as stack:
        for watcher in watchers:
            stack.enter_context(watcher.watching(operators.running))
        count = ranks.run(bar, feed)
    if not count:
        raise ValueError("batches is empty, so there are no statistics to take")
    return count


class _Operators(TorchFunctionMode):
    """Collects what subclasses pass to the operator, since they may reshape their input first."""

    def __init__(self) -> None:
        super().__init__()
        self.running: list[_Watcher] = []

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.batch_norm and kwargs["training"]:
            for watcher in self.running:
                if args[1] is watcher.layer.running_mean:
                    watcher.population.observe(args[0])
        return function(*args, **(kwargs or {}))


class _Watcher:
    """Collects one layer's inputs, and has it use batch statistics without touching its buffers."""

    def __init__(self, name: str, layer: Any, group: Any) -> None:
        if nn.parameter.is_lazy(layer.running_mean):
            raise ValueError(f"{name} is a lazy layer: run the model once, then recalibrate")
        self.name, self.layer = name, layer
        self.mean, self.variance = layer.running_mean, layer.running_var
        self.population = Population(self.mean)
        self.group = group
        self.synchronises = isinstance(layer, Synchronised | nn.SyncBatchNorm)
        if self.synchronises:
            self.group = layer.process_group or dist.group.WORLD
            self.group = self.group if count_ranks(self.group) > 1 else None
        self.is_known = self.synchronises or reason_to_leave(layer, sync=True) is None
        self.in_step = False

    @contextlib.contextmanager
    def watching(self, running: list["_Watcher"]) -> Iterator[None]:
        layer = self.layer
        buffers = dict(layer.named_buffers(recurse=False, remove_duplicate=False))
        copies = {name: buffer.clone() for name, buffer in buffers.items()}

        def after(*_: Any) -> None:
            layer._buffers.update(copies)  # the rest of the model may read them
            if self in running:
                running.remove(self)

        with contextlib.ExitStack() as hooks:
            hooks.callback(layer._buffers.update, buffers)
            layer._buffers.update(copies)
            if self.is_known:
                hooks.enter_context(layer.register_forward_pre_hook(self.see, with_kwargs=True))
            else:
                layer.train()
                for child in layer.children():
                    child.eval()
                hooks.enter_context(
                    layer.register_forward_pre_hook(lambda *_: running.append(self))
                )
            hooks.enter_context(layer.register_forward_hook(after, prepend=True, always_call=True))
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
        can_join = isinstance(layer, Synchronised) or (self.synchronises and not x.is_cpu)
        layer.training = self.in_step and can_join
        layer.running_mean = layer.running_var = None
        if x.numel() == x.size(1) and not layer.training:
            # One value has no statistics of its own, as in a loader's last batch.
            known = self.population.count > 1
            mean, variance = self.population.statistics() if known else (self.mean, self.variance)
            layer.running_mean, layer.running_var = mean.to(self.mean), variance.to(self.variance)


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
def _modes_restored(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    trainable = {parameter: parameter.requires_grad for parameter in model.parameters()}
    try:
        yield
    finally:
        # Parents come first. A module's own train() may do more than set the flag.
        for module, training in modes.items():
            if module.training != training:
                module.train(training)
                module.training = training
        for parameter, requires_grad in trainable.items():
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad = requires_grad


def _feed(model: nn.Module, batch: Any, device: torch.device) -> None:
    if isinstance(batch, tuple | list):
        batch = batch[0]
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    batch = map_tensors(lambda tensor: tensor.to(device), batch)
    model(**batch) if isinstance(batch, dict) else model(batch)


def _statistics(watchers: list[_Watcher]) -> dict[Any, tuple[Tensor, Tensor]]:
    """The mean and the variance of each layer that saw enough values."""
    populations = [watcher.population for watcher in watchers]
    for_means = pooled(populations, [watcher.mean for watcher in watchers])
    for_variances = pooled(populations, [watcher.variance for watcher in watchers])
    results = {
        watcher.layer: (for_mean.statistics()[0], for_variance.statistics()[1])
        for watcher, for_mean, for_variance in zip(watchers, for_means, for_variances, strict=True)
        if min(for_mean.count, for_variance.count) > 1
    }
    if not results:
        raise ValueError("no layer saw two values per channel, which a variance needs")
    for watcher in watchers:
        buffers = watcher.mean, watcher.variance
        for value, buffer in zip(results.get(watcher.layer, ()), buffers, strict=False):
            if not value.to(buffer.dtype).isfinite().all():
                raise ValueError(
                    f"the statistics of {watcher.name} are not finite in {buffer.dtype}: check the "
                    "batches for inf and NaN. No statistics changed."
                )
    return results


def _store(
    results: dict[Any, tuple[Tensor, Tensor]], batches: int, undo: contextlib.ExitStack
) -> None:
    for layer, statistics in results.items():
        buffers = layer.running_mean, layer.running_var, layer.num_batches_tracked
        for buffer, value in zip(buffers, (*statistics, torch.tensor(batches)), strict=True):
            if buffer is not None:
                undo.callback(buffer.copy_, buffer.clone())
                buffer.copy_(value.to(buffer.dtype))
