"""The insides of `torch.nn.Module`."""

from typing import Any

from torch.nn import Module
from torch.nn.modules import module as _all_modules

_usual_call = Module._wrapped_call_impl
_usual_call_impl, _usual_getattr = Module._call_impl, Module.__getattr__


def has_hooks(module: Module, pre_hooks: bool = True) -> bool:
    """Whether a hook would see the module's call or its gradients."""
    try:
        return bool(
            module._forward_hooks
            or module._backward_hooks
            or module._backward_pre_hooks
            or _all_modules._global_forward_hooks
            or _all_modules._global_backward_hooks
            or _all_modules._global_backward_pre_hooks
            or (pre_hooks and (module._forward_pre_hooks or _all_modules._global_forward_pre_hooks))
        )
    except AttributeError:
        return True


class _UnderFx:
    """A tracer replaces `Module.__call__` while it runs. At other times this is torch's own method,
    which costs an eager call less than a wrapper would, and which Dynamo knows it may skip.
    """

    def __get__(self, layer: Any, owner: Any) -> Any:
        holder = owner if layer is None else layer
        return holder._call_as_usual if Module.__call__ is _usual_call else holder._call_as_leaf


class LeafUnderFx(Module):
    """While torch.fx traces, a call goes to the subclass's `_call_as_leaf`, ahead of any hook."""

    _call_as_usual = Module._call_impl
    _call_impl = _UnderFx()  # type: ignore[assignment]


REPLICATE = "_replicate_for_data_parallel"
"""The method with which DataParallel copies a module."""


def is_called_plainly(module: Module) -> bool:
    """Whether `module(x)` is just `module.forward(x)`. It is not while torch.fx traces."""
    cls = type(module)
    return (
        cls.__call__ is _usual_call
        and cls._call_impl is _usual_call_impl
        and module._compiled_call_impl is None
        and not has_hooks(module)
    )


def plain_child(module: Any, name: str) -> Module | None:
    """`getattr(module, name)` if that just looks up a child, in less time."""
    if not isinstance(module, Module) or type(module).__getattr__ is not _usual_getattr:
        return None
    child = module._modules.get(name)
    if child is not None:
        for cls in type(module).__mro__[:-1]:
            if name in cls.__dict__:
                return None
    return module.__dict__.get(name, child) if child is not None else None
