"""How Inductor's Python wrapper calls bnext's operators.

These are private interfaces of torch. Without them it calls the operators as it does any others.
"""

import contextlib
import copy
import functools
from typing import Any


def _lendable(node: Any, places: tuple[int, ...], graph: Any) -> list[Any]:
    """For each place, the output that the wrapper should allocate, or None.

    The wrapper reuses its dead buffers, where a new large tensor on the CPU would have to fault its
    pages in. If the inputs differ in layout, the kernels reuse their own copy of one instead.
    """
    outputs = [node.outputs[place] for place in places]
    return [
        output
        if output is not None
        and output.get_device().type == "cpu"
        and output.get_name() not in graph.removed_buffers
        and all(
            list(each.get_stride()) == list(output.get_stride())
            for each in node.inputs
            if list(each.get_size()) == list(output.get_size())
        )
        else None
        for output in outputs
    ]


@functools.cache
def call_directly(operator: Any, like_x: tuple[int, ...]) -> None:
    """Have the wrapper call `operator.direct`, with a tensor or None for each output `like_x`.

    Going through the dispatcher to a Python function takes longer than a small batch norm does.
    """

    def generate(node: Any, _: object) -> None:
        wrapper, names = V.graph.wrapper_code, []
        for output in _lendable(node, like_x, V.graph):
            names.append("None" if output is None else output.get_name())
            if output is not None:
                wrapper.writeline(AllocateLine(wrapper, output))
        direct = copy.copy(node)
        direct.python_kernel_name += ".direct"
        direct.codegen_args = lambda: [*node.codegen_args(), *names]
        wrapper.generate_fallback_kernel(direct)

    with contextlib.suppress(ImportError, AttributeError):
        from torch._inductor.codegen import custom_extern_kernel_codegen as registry
        from torch._inductor.codegen.wrapper import AllocateLine
        from torch._inductor.virtualized import V

        generator = registry.CustomCodegen(python=generate)
        registry.CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{operator}"] = generator
