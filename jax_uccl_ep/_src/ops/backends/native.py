"""Lowers exchanges to calls of the FFI handlers. xla_ffi/ffi/parse.cc lists their operands."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_uccl_ep._src.core import compat, fp8
from jax_uccl_ep._src.core.extension import native
from jax_uccl_ep._src.hlo import sites
from jax_uccl_ep._src.kernels.devices import VENDORS
from jax_uccl_ep._src.ops.routing import Scheme
from jax_uccl_ep._src.ops.slices import Slices
from jax_uccl_ep._src.runtime.backends import NativeBackend
from jax_uccl_ep._src.runtime.group import Group

_PREFIX = "jax_uccl_ep."
_GRAPH_PREFIX = _PREFIX + "graph."
_WHOLE, _START, _FINISH = range(3)
# With mode="auto", a call of at least this many tokens per rank uses high-throughput mode.
_FORWARD_FROM_TOKENS = 4  # The modes cross here on CPUs: see docs/reference/benchmarks.md.
_FORWARD_FROM_TOKENS_ON_GPUS = 32  # The modelled times cross here: see the same page.

for _prefix, _target, _platform in (
    (_PREFIX, native.Target.CPU, "cpu"),
    (_PREFIX, native.Target.GPU, "CUDA"),
    (_PREFIX, native.Target.GPU, "ROCM"),
    (_GRAPH_PREFIX, native.Target.GPU_GRAPH, "CUDA"),
    (_GRAPH_PREFIX, native.Target.GPU_GRAPH, "ROCM"),
):
    for _name, _handler in native.handlers(_target).items():
        jax.ffi.register_ffi_target(_prefix + _name, _handler, platform=_platform)
        compat.allow_export(_prefix + _name)  # `sites` refuses calls from another version.


class _Attributes(NamedTuple):
    """The attributes of a custom call. xla_ffi/ffi/parse.h describes them."""

    experts: int
    capacity: int
    align: int = 1
    zero_padding: bool = True
    forwarded: bool = False
    option: int = 0
    stage: int = _WHOLE
    wire: int = 0
    quantised: np.int64 = np.int64(0)
    keep: bool = False


@functools.cache
def _custom_call(name: str, target: str) -> Primitive:
    """Stands in for `ffi_call`, because a profile names an operation after its primitive."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, results, **__: results)

    def lowering(
        context: Any, *operands: Any, results: Any, aliases: Any, **attributes: Any
    ) -> Any:
        call = jax.ffi.ffi_lowering(target, operand_output_aliases=dict(aliases))
        return call(context, *operands, **attributes)

    mlir.register_lowering(primitive, lowering)
    return primitive


def _is_forwarded(backend: NativeBackend, scheme: Scheme, tokens: int) -> bool:
    """Returns whether the call's inter-node tokens go through forwarders (high-throughput mode)."""
    if not scheme.group._scratch_layout.has_forwarders:
        return False
    if scheme.mode != "auto":
        return scheme.mode == "high_throughput"
    on_gpus = backend.kernels in VENDORS
    return tokens >= (_FORWARD_FROM_TOKENS_ON_GPUS if on_gpus else _FORWARD_FROM_TOKENS)


def lower(
    backend: NativeBackend,
    exchange: Primitive,
    scheme: Scheme,
    operands: Sequence[jax.Array],
    *,
    for_gpu: bool,
    starting: bool = False,
    ticket: jax.Array | None = None,
    **params: Any,
) -> Sequence[jax.Array]:
    """Makes one custom call, to the handler that has the exchange's name."""
    group, name, wire = scheme.group, exchange.name.removeprefix("ep_"), params.get("wire")
    result_types, _ = exchange.abstract_eval(*map(jax.typeof, operands), scheme=scheme, **params)
    tokens, top_k = operands[0].shape
    dispatches, staged = name == "dispatch", starting or ticket is not None
    capacity = params["capacity"] if dispatches else operands[1].shape[0]
    # An exchange has at most one of these parameters, so they share an attribute.
    option = params.get("drop") or params.get("scalars") or params.get("scales", 0)
    forwarded = _is_forwarded(backend, scheme, tokens)
    scratch_bytes = group._scratch_layout.scratch_bytes(
        tokens,
        top_k,
        scheme.num_experts,
        capacity=capacity,
        forwarded=forwarded,
        dispatch=dispatches,
        on_device=for_gpu or backend.on_device,
    )
    results = [ShapedArray(t.shape, t.dtype) for t in result_types]
    if starting:
        results = [ShapedArray((), np.dtype(np.int32)), *results[: int(dispatches)]]
    outputs = _call(
        group,
        name,
        [*([] if ticket is None else [ticket]), *operands],
        results,
        for_gpu=for_gpu,
        scratch_bytes=scratch_bytes,
        attributes=_Attributes(
            experts=scheme.num_experts,
            capacity=capacity,
            align=scheme.align,
            zero_padding=scheme.zero_padding,
            forwarded=forwarded,
            option=int(option),
            stage=_START if starting else _FINISH if staged else _WHOLE,
            wire=0 if wire is None else 1 + wire.power_of_two,
            quantised=np.int64(
                sum(fp8.is_quantised(wire, x) << i for i, x in enumerate(operands[2:]))
            ),
            keep=wire is not None and wire.keep,
        ),
    )
    return outputs[:1] if starting else outputs


def lower_ragged(
    group: Group,
    operand: jax.Array,
    output: jax.Array,
    sent: Slices,
    received: Slices,
    fault: jax.Array,
    *,
    for_gpu: bool,
) -> jax.Array:
    """Makes the custom call of a ragged all-to-all, which writes into `output`'s own buffer."""
    table = jnp.concatenate([sent.offsets, sent.ends(), received.offsets, received.ends()])
    (result,) = _call(
        group,
        "ragged_all_to_all",
        [operand, output, table, fault],
        [ShapedArray(output.shape, output.dtype)],
        for_gpu=for_gpu,
        scratch_bytes=group._scratch_layout.ragged_scratch_bytes(),
        attributes=_Attributes(experts=group.size, capacity=len(output)),
        in_place=1,
    )
    return result


def _call(
    group: Group,
    name: str,
    operands: Sequence[jax.Array],
    results: Sequence[ShapedArray],
    *,
    for_gpu: bool,
    scratch_bytes: int,
    attributes: _Attributes,
    in_place: int | None = None,
) -> list[jax.Array]:
    """Calls a handler. The first result shares the buffer of the operand `in_place`, if any."""
    scratch = ShapedArray((-(-scratch_bytes // 4),), np.dtype(np.int32))
    prefix = _GRAPH_PREFIX if for_gpu and group._settings.graph_capture else _PREFIX
    suffix = ("", "_start", "_finish")[attributes.stage]
    _, *outputs = _custom_call(f"ep_{name}{suffix}", prefix + name).bind(
        group._ranks.position(),
        *operands,
        results=(scratch, *results),
        aliases=() if in_place is None else ((1 + in_place, 1),),
        group=group._key,
        site=sites.PLACEHOLDER,
        **{k: np.int32(v) if type(v) is int else v for k, v in attributes._asdict().items()},
    )
    return outputs


def report(group: Group, fault: jax.Array) -> jax.Array:
    """Hands a routing fault to the group, and returns its status."""
    status = jax.ShapeDtypeStruct((), np.int32)
    return jax.ffi.ffi_call(_PREFIX + "report", status)(fault, group=group._key)
