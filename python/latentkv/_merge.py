"""The merge of attention states."""

from collections.abc import Sequence

from . import _native
from ._arrays import Array, as_operands, export, framework_of, is_traced, shape_of
from ._backend import Backend, BackendFields, fields_of, text_of
from ._errors import InvalidArgumentError


def merge_states(
    outputs: Sequence[Array],
    lses: Sequence[Array],
    *,
    sinks: Array | None = None,
    backend: Backend | None = None,
) -> tuple[Array, Array]:
    """Combines attention over disjoint sets of keys into attention over their union.

    Args:
        outputs: Each is [tokens, heads, width].
        lses: Each is float32 [tokens, heads], a natural log. Either infinity marks an empty row.
        sinks: Optional, float32 [heads]. The calls that made the states must have had none.

    Returns:
        The output, of the first one's type, and its log-sum-exp.
    """
    if len(outputs) == 0 or len(outputs) != len(lses):
        raise InvalidArgumentError(
            f"there are {len(outputs)} outputs and {len(lses)} lses, expected the same number, "
            "and at least 1"
        )
    if is_traced(outputs[0]):
        from . import ops

        states = as_operands(*outputs), as_operands(*lses)
        out, lse = ops.merge_states(*states, *as_operands(sinks), text_of(backend))
        return out, lse
    return merge(outputs, lses, sinks, fields_of(backend))


def merge(
    outputs: Sequence[Array],
    lses: Sequence[Array],
    sinks: Array | None,
    backend: BackendFields | None,
) -> tuple[Array, Array]:
    first = outputs[0]
    framework = framework_of("outputs[0]", first)
    shape = shape_of("outputs[0]", first, 3)
    out = framework.empty(first, shape)
    lse = framework.empty(first, shape[:2], "float32")
    arrays = {"out": out, "lse": lse, "sinks": sinks}
    for index, state in enumerate(zip(outputs, lses, strict=True)):
        arrays[f"outputs[{index}]"], arrays[f"lses[{index}]"] = state
    _native.merge_states(len(outputs), backend, export(arrays), framework.queue(first))
    return framework.adopt(out, first), framework.adopt(lse, first)
