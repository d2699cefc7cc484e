"""Joins an implementation's forward and backward kernels under one `custom_vjp`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, NoReturn, Protocol, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from pallas_attn.core.arrays import Tree, keep
from pallas_attn.core.automatic import partitioned, summed
from pallas_attn.core.backend import Backend
from pallas_attn.core.collectives import varying_like

_NAME = "pallas_attn"
# JAX caches traces by the identity of a policy, so layers that share this one object are traced and lowered once.
checkpoint_policy = jax.checkpoint_policies.save_only_these_names(_NAME)


class HasBackend(Protocol):
    @property
    def backend(self) -> Backend: ...


Inputs = TypeVar("Inputs")  # the arrays that have gradients
Layout = TypeVar("Layout")  # the integer arrays
Options = TypeVar("Options", bound=HasBackend)  # the static arguments
Outputs = TypeVar("Outputs")
Residuals = TypeVar("Residuals")
# Residuals with four axes, and the others. Each list has None in the places of the other's.
_ByRank: TypeAlias = tuple[list[jax.Array | None], list[jax.Array | None]]

# Stands for an input that the call has, but whose values the backward pass does not read. It is an empty pytree, as an
# empty array among the residuals of a `shard_map` can crash the XLA of jax 0.11.2.
NOT_SAVED: Any = ()


class PassAxes(NamedTuple):
    """The axes along which XLA may split the passes, as `partitioned` takes them. The defaults are the recurrences'."""

    inputs: object = "batch time heads"
    layout: object = "batch"
    outputs: object = "batch time heads"
    residuals: object = "batch time heads"


@dataclasses.dataclass(frozen=True)
class Passes(Generic[Inputs, Layout, Options, Outputs, Residuals]):
    """The functions that launch an op's kernels."""

    forward: Callable[[Inputs, Layout, Options], tuple[Outputs, Residuals]]
    # From the residuals and the outputs' cotangents to the inputs' gradients.
    backward: Callable[[Inputs, Layout, Residuals, Outputs, Options], Inputs]
    # `forward` for a call that is not differentiated, if leaving out the residuals saves time.
    infer: Callable[[Inputs, Layout, Options], Outputs] | None = None
    # What is kept of the inputs for `backward`, if the residuals stand for some of them.
    needed_inputs: Callable[[Inputs], Inputs] = lambda inputs: inputs
    axes: PassAxes = dataclasses.field(kw_only=True)


def splittable(launch: Callable[..., Outputs], axes: tuple[object, ...], result_axes: object) -> Callable[..., Outputs]:
    """`launch(*operands, options)`, which XLA may split over an automatic mesh. `axes` are those of the operands."""

    def run(*arguments: Any) -> Outputs:
        *operands, options = arguments
        return partitioned(lambda operands: launch(*operands, options), tuple(operands), axes, result_axes)

    return run


def once_differentiable(launch: Callable[..., Outputs], options: HasBackend) -> Callable[..., Outputs]:
    """`launch(*operands, options)`, with a clear error for a derivative that reaches its kernels."""

    @jax.custom_jvp
    def guarded(*operands: object) -> Outputs:
        with jax.enable_x64(False):  # kernels count in int32
            return varying_like(launch(*operands, options), operands)

    @guarded.defjvp
    def refuse(primals: object, tangents: object) -> NoReturn:
        raise NotImplementedError(
            f"The {options.backend.name!r} kernels have first derivatives in reverse mode only; "
            "pass implementation='xla' for forward mode and for higher derivatives"
        )

    return guarded


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Distinct:
    """A pytree in which an array that stands in several places is held once, so that it is also saved once."""

    arrays: list[jax.Array]
    places: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    structure: jax.tree_util.PyTreeDef = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(tree: object) -> "_Distinct":
        leaves, structure = jax.tree.flatten(tree)
        by_id = {id(leaf): leaf for leaf in leaves}
        return _Distinct(list(by_id.values()), tuple(list(by_id).index(id(leaf)) for leaf in leaves), structure)

    def tree(self) -> Any:
        return self.structure.unflatten([self.arrays[place] for place in self.places])


def named(op: str | None, tree: Tree, but: object = ()) -> Tree:
    """Names the arrays, except those in `but`, for a checkpoint policy: both "pallas_attn" and "pallas_attn.<op>"."""
    if op is None:
        return tree
    skipped = {id(leaf) for leaf in jax.tree.leaves(but)}

    def with_names(x: jax.Array) -> jax.Array:
        return x if id(x) in skipped else checkpoint_name(checkpoint_name(x, f"{_NAME}.{op}"), _NAME)

    return jax.tree.map(with_names, _Distinct.of(tree)).tree()


def with_named_residuals(op: str | None, function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """`function(*arrays)`, for another library's kernels, whose own `custom_vjp` names nothing.

    XLA may split them as it does ours. The arrays, the output and the residuals with four axes must be
    [batch, time, heads, dim], and the other residuals [batch, heads, ...].
    """
    tokens = "batch time heads"
    residual_axes = tokens, "batch heads"

    def forward_on_shards(arrays: tuple[jax.Array, ...]) -> tuple[jax.Array, _ByRank]:
        out, pull = jax.vjp(function, *arrays)
        leaves = jax.tree.leaves(pull)
        return out, ([x if x.ndim == 4 else None for x in leaves], [None if x.ndim == 4 else x for x in leaves])

    def backward_on_shards(operands: tuple[_ByRank, jax.Array, tuple[jax.Array, ...]]) -> tuple[jax.Array, ...]:
        residuals, cotangent, arrays = operands
        # The function that `jax.vjp` returns holds the shapes that it was traced for, so it is built again.
        structure = jax.tree.structure(jax.eval_shape(lambda: jax.vjp(function, *arrays)[1]))
        pull = jax.tree.unflatten(structure, [y if x is None else x for x, y in zip(*residuals, strict=True)])
        return pull(cotangent)

    def forward(*arrays: jax.Array) -> tuple[jax.Array, tuple[_ByRank, tuple[jax.Array, ...]]]:
        out, residuals = named(op, partitioned(forward_on_shards, arrays, tokens, (tokens, residual_axes)), but=arrays)
        return out, (residuals, arrays)

    def backward(saved: tuple[_ByRank, tuple[jax.Array, ...]], cotangent: jax.Array) -> tuple[jax.Array, ...]:
        residuals, arrays = saved
        axes = residual_axes, tokens, tokens
        return partitioned(backward_on_shards, (residuals, cotangent, arrays), axes, summed(tokens))

    run = jax.custom_vjp(lambda *arrays: partitioned(lambda arrays: function(*arrays), arrays, tokens, tokens))
    run.defvjp(forward, backward)
    return run(*arrays)


def by_pass(infer: Callable[[Inputs], Outputs], train: Callable[[Inputs], Outputs], inputs: Inputs) -> Outputs:
    """`train(inputs)` where the call is differentiated, and else `infer(inputs)`. The two must mean the same."""
    run = jax.custom_vjp(lambda inputs: infer(inputs))
    run.defvjp(lambda inputs: jax.vjp(train, inputs), lambda pull, cotangents: pull(cotangents))
    return run(inputs)


def _without_stale_nans(residual: jax.Array) -> jax.Array:
    """A ragged batch's residuals have room for chunks that no kernel writes. A true NaN still shows in the outputs."""
    return keep(~jnp.isnan(residual), residual) if jnp.issubdtype(residual.dtype, jnp.floating) else residual


@jax.custom_batching.custom_vmap
def mapped_together(results: Tree) -> Tree:
    """The identity, but `vmap` maps all of these results of a `custom_vjp` if it maps any.

    JAX would count the cotangent of a result that is shared among the mapped calls once for each call.
    """
    return results


@mapped_together.def_vmap
def _broadcast_shared(size: int, is_mapped: list[Any], results: Tree) -> tuple[Tree, Tree]:
    results = jax.tree.map(lambda mapped, x: x if mapped else lax.broadcast(x, [size]), is_mapped[0], results)
    return mapped_together(results), jax.tree.map(lambda _: True, results)


def run_kernels(
    passes: Passes[Inputs, Layout, Options, Outputs, Residuals], inputs: Inputs, layout: Layout, options: Options
) -> Outputs:
    """The op's outputs, which `jax.grad` differentiates by `passes.backward`."""
    axes = passes.axes
    of_call = axes.inputs, axes.layout
    split_forward = splittable(passes.forward, of_call, (axes.outputs, axes.residuals))
    split_backward = splittable(passes.backward, (*of_call, axes.residuals, summed(axes.outputs)), summed(axes.inputs))
    forward = once_differentiable(lambda *arguments: _Distinct.of(split_forward(*arguments)), options)
    backward = once_differentiable(split_backward, options)

    @jax.custom_vjp
    def run(inputs: Inputs, layout: Layout) -> Outputs:
        if passes.infer is not None:
            outputs = once_differentiable(splittable(passes.infer, of_call, axes.outputs), options)(inputs, layout)
        else:
            outputs, _ = forward(inputs, layout).tree()
        return mapped_together(outputs)

    def run_forward(inputs: Inputs, layout: Layout) -> tuple[Outputs, tuple[Inputs, Layout, Residuals]]:
        # The names come last, so that a checkpoint can drop an output that nothing uses.
        outputs, residuals = mapped_together(forward(inputs, layout)).tree()
        if options.backend.debugs_nans:
            residuals = jax.tree.map(_without_stale_nans, residuals)
        outputs, residuals = named(options.backend.residual_name, (outputs, residuals))
        return outputs, (passes.needed_inputs(inputs), layout, residuals)

    def run_backward(saved: tuple[Inputs, Layout, Residuals], cotangents: Outputs) -> tuple[Inputs, None]:
        return backward(*saved, cotangents), None

    run.defvjp(run_forward, run_backward)
    return run(inputs, layout)


class InferenceOnly(NamedTuple):
    """What the error says if a gradient is asked of a kernel that has none."""

    subject: str
    op_for_training: str


DECODING_STEP = InferenceOnly("the decoding step", "gated_delta_rule")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def without_gradient(
    kernel: InferenceOnly, launch: Callable[..., Outputs], options: HasBackend, *operands: object
) -> Outputs:
    """Runs `launch(*operands, options)`. It may stand in a differentiated function, if no gradient flows through it."""
    return once_differentiable(launch, options)(*operands)


def _refuse_gradient(
    kernel: InferenceOnly, launch: Callable[..., object], options: HasBackend, saved: None, cotangents: object
) -> NoReturn:
    raise NotImplementedError(
        f"The {options.backend.name!r} kernel of {kernel.subject} has no gradient; "
        f"pass implementation='xla', or train with {kernel.op_for_training}"
    )


without_gradient.defvjp(lambda *arguments: (without_gradient(*arguments), None), _refuse_gradient)
