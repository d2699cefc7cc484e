"""Launches a warp-specialised kernel on Mosaic GPU, and gives each of its warpgroups a role."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from pallas_attn.core.arrays import round_up
from pallas_attn.core.backend import Backend
from pallas_attn.core.collectives import varying_axes, varying_like
from pallas_attn.gpu.alignment import in_own_buffers
from pallas_attn.gpu.mosaic import idioms
from pallas_attn.gpu.mosaic.tma import CLUSTER, Views
from pallas_attn.gpu.refs import Ref

Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")
Buffers = TypeVar("Buffers")

_SHARED_BYTES = 227 * 1024

# Lane semantics: the layout search of the default takes minutes on these kernels.
_PARAMETERS = plgpu.CompilerParams(
    approx_math=True,
    unsafe_no_auto_barriers=True,
    reduction_scratch_bytes=0,
    lowering_semantics=plgpu.LoweringSemantics.Lane,
)

# The identity, but its result is not typed as varying inside `shard_map`. Pallas refuses to update an array that is,
# and on jax 0.11.2 also to let single warps read one.
_unvarying = Primitive("unvarying")
_unvarying.def_abstract_eval(lambda x: x.update(manual_axis_type=x.manual_axis_type.update(varying=frozenset())))
mlir.register_lowering(_unvarying, lambda context, x: [x])
_unvarying.def_impl(lambda x: x)
batching.defvectorized(_unvarying)


def _as_operands(arrays: Inputs) -> Inputs:
    return jax.tree.map(lambda x: _unvarying.bind(x) if varying_axes(x) else x, in_own_buffers(arrays))


def launch(
    kernel: Callable[[Inputs, Outputs, Buffers], None],
    name: str,
    inputs: Inputs,
    outputs: Outputs,
    buffers: Buffers,
    blocks: int,
    warpgroups: int,
    backend: Backend,
    cluster: int = 1,
) -> Outputs:
    """Runs `kernel(input_refs, output_refs, buffers)`. All are pytrees, in which None stays None.

    `outputs` holds each result's `jax.ShapeDtypeStruct`, and `buffers` the shared memory and barriers of one block.
    Inside `shard_map` the results are typed as varying wherever the inputs are. With a `cluster` of several blocks,
    `blocks` counts the clusters.
    """
    call = _build(kernel, name, [outputs], buffers, blocks, warpgroups, backend, cluster)
    (results,) = call(_as_operands(inputs))
    return varying_like(in_own_buffers(results), inputs)


def launch_in_place(
    kernel: Callable[[Inputs, Outputs, Buffers], None],
    name: str,
    inputs: Inputs,
    outputs: Outputs,
    buffers: Buffers,
    blocks: int,
    warpgroups: int,
    backend: Backend,
) -> Outputs:
    """`launch` for a kernel that updates some of its results in place. `outputs` holds those as arrays."""
    leaves, structure = jax.tree.flatten(outputs)
    new = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)}
    old = {index: leaf for index, leaf in enumerate(leaves) if index not in new}
    if not old:
        return launch(kernel, name, inputs, outputs, buffers, blocks, warpgroups, backend)

    def joined(first: dict[int, Ref], second: dict[int, Ref]) -> Outputs:
        return jax.tree.unflatten(structure, [(first | second)[index] for index in range(len(leaves))])

    def body(given: tuple[Inputs, dict[int, Ref]], new_refs: dict[int, Ref], buffers: Buffers) -> None:
        input_refs, old_refs = given
        kernel(input_refs, joined(old_refs, new_refs), buffers)

    call = _build(body, name, [new], buffers, blocks, warpgroups, backend)

    @jax.custom_batching.sequential_vmap  # `run_state` has no rule for `vmap`
    def update(inputs: Inputs, old: dict[int, jax.Array]) -> Outputs:
        def run(refs: tuple[dict[int, Ref], dict[int, Ref]]) -> None:
            old_refs, new_refs = refs
            (results,) = call((_as_operands(inputs), old_refs))
            for index, result in results.items():  # `run_state` returns only its refs. XLA drops their zeros.
                new_refs[index][...] = result

        # Given slices, XLA would pass the old and the new array as different buffers, and lose what is not overwritten.
        arrays = _as_operands(old), jax.tree.map(jnp.zeros_like, new)
        return in_own_buffers(joined(*pl.run_state(run)(arrays)))

    return varying_like(update(inputs, old), (inputs, old))


def _build(
    kernel: Callable[[Inputs, Outputs, Buffers], None],
    name: str,
    out_type: list[Outputs],
    buffers: Buffers,
    blocks: int,
    warpgroups: int,
    backend: Backend,
    cluster: int = 1,
) -> Callable[..., list[Outputs]]:
    def body(input_refs: Inputs, output_refs: Outputs, allocated: Buffers) -> None:
        def as_views(wanted: Ref, refs: Ref) -> Ref:
            return Views(*refs) if isinstance(wanted, idioms.RefUnion) else refs

        with jax.enable_x64(False):  # Kernels count in int32, and `vmap` traces this body outside the op's own context.
            kernel(input_refs, output_refs, jax.tree.map(as_views, buffers, allocated))

    return plgpu.kernel(
        body,
        out_type=out_type,
        scratch_types=[buffers],  # type: ignore[list-item]  # any pytree will do
        grid=(blocks,),
        grid_names=("block",),
        cluster=(cluster,) if cluster > 1 else (),
        cluster_names=(CLUSTER,) if cluster > 1 else (),
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=_PARAMETERS,
        interpret=plgpu.InterpretGPUParams(detect_races=True) if backend.interpret else None,
    )


def fits(buffers: object) -> bool:
    """Whether a block's shared memory holds this pytree of buffers and barriers."""
    return _bytes_of(buffers) <= _SHARED_BYTES - 1024  # the last KiB holds the barriers


def _bytes_of(buffers: object) -> int:
    total = 0
    for buffer in jax.tree.leaves(buffers):
        if isinstance(buffer, idioms.RefUnion):  # its members share their memory
            total += max(map(_bytes_of, buffer.refs))
        elif not isinstance(buffer, plgpu.Barrier | plgpu.ClusterBarrier):  # each buffer starts at a multiple of 1 KiB
            total += round_up(math.prod(buffer.shape) * jnp.dtype(buffer.dtype).itemsize, 1024)
    return total


class Role(NamedTuple):
    """What some warpgroups of a block do, and how many registers each of their threads needs."""

    run: Callable[[], None]
    registers: int
    warpgroups: int = 1


def take_roles(*roles: Role) -> None:
    """Gives the block's warpgroups these roles, in order."""
    count = sum(role.warpgroups for role in roles)
    at_launch = 512 // count // 8 * 8  # an SM has 512 registers for each thread of one warpgroup
    warpgroup = lax.axis_index("warpgroup")
    first = 0
    for role in roles:

        @pl.when((warpgroup >= first) & (warpgroup < first + role.warpgroups))
        def _(role: Role = role) -> None:
            if count > 2:  # two warpgroups have all the registers that a thread can address
                plgpu.set_max_registers(role.registers, action="increase" if role.registers > at_launch else "decrease")
            role.run()
            plgpu.wait_smem_to_gmem(0)

        first += role.warpgroups


def share_of(items: int | jax.Array, worker: jax.Array, workers: int) -> jax.Array:
    """How many of the items `worker`, `worker + workers`, ... there are: a persistent kernel's trip count."""
    return lax.div(items - worker + (workers - 1), workers)
