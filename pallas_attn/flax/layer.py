"""The base class of the layers: their public methods, the checks of their arguments, and the output projection."""

from collections.abc import Callable
from typing import ClassVar, Self, cast, overload

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.tree_util import KeyPath
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_attn.core import checks, dispatch, pools, sharding
from pallas_attn.core.arrays import Tree, keep, keep_or_nan, resize, round_up
from pallas_attn.core.backend import Backend
from pallas_attn.core.collectives import SequenceAxis
from pallas_attn.core.sequences import Sequences, checked_cu_seqlens
from pallas_attn.decode.dispatch import backend_for
from pallas_attn.delta_step.algebra import is_valid_count
from pallas_attn.delta_step.api import checked_counts
from pallas_attn.flax import key_cache
from pallas_attn.flax.cache import paged_fork
from pallas_attn.flax.cache import rows as cache_rows
from pallas_attn.flax.cache.isolation import PackedRows, has_non_finite, zero_non_finite
from pallas_attn.flax.calls import (
    MOST_DRAFT_TOKENS,
    Boundaries,
    Cache,
    CallArrays,
    Choice,
    Context,
    Draft,
    Projected,
    Table,
)
from pallas_attn.flax.documents import continuation_of
from pallas_attn.flax.hugging_face.convertible import Convertible
from pallas_attn.flax.parallel.heads import LocalHeads
from pallas_attn.flax.parallel.sharded import ShardedLayer
from pallas_attn.flax.parts import ALIGNED_ROWS, Initializer, Projection, out_of_heads


class Layer(ShardedLayer[Cache], Convertible, dispatch.RunsOps):
    """Projects its input into heads, mixes the tokens with an op, and projects the heads back.

    A subclass creates its parameters, sets `_cache_axes`, and defines each method that raises `NotImplementedError`.
    """

    _cache_dtypes: ClassVar[tuple[DTypeLike, ...]] = checks.FLOATS

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None,
        out_features: int | None,
        *,
        use_bias: bool,
        dtype: DTypeLike | None,
        param_dtype: DTypeLike,
        kernel_init: Initializer,
        implementation: str | None,
        interpret: bool,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_heads = checks.count("num_heads", num_heads)
        self.in_features = checks.count("in_features", in_features)
        qkv_features = checks.count("qkv_features", in_features if qkv_features is None else qkv_features)
        self.out_features = checks.count("out_features", in_features if out_features is None else out_features)
        if qkv_features % num_heads:
            raise ValueError(f"num_heads={num_heads} must divide qkv_features={qkv_features}")
        _check_dtype("dtype", dtype)
        _check_dtype("param_dtype", param_dtype)
        if not callable(kernel_init):
            raise TypeError(f"kernel_init must be an initialiser, such as jax.nn.initializers.normal(): {kernel_init}")
        dispatch.candidates(type(self).__name__, self._table(), dispatch.Request(implementation, interpret, None))
        self.head_dim = qkv_features // num_heads
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.implementation = implementation
        self.interpret = interpret
        self._use_bias = checks.flag("use_bias", use_bias)
        self._kernel_init = kernel_init
        self.out = self._projection(rngs, {"heads": num_heads, "dim": self.head_dim}, features=self.out_features)

    def _projection(self, rngs: nnx.Rngs, inputs: dict[str, int] | None = None, **outputs: int) -> Projection:
        return Projection(
            inputs or {"features": self.in_features},
            outputs,
            use_bias=self._use_bias,
            kernel_init=self._kernel_init,
            param_dtype=self.param_dtype,
            rngs=rngs,
        )

    def _cache_dtype(self, given: DTypeLike | None) -> DTypeLike:
        _check_dtype("dtype", given, self._cache_dtypes)
        return next(dtype for dtype in (given, self.dtype, self.param_dtype) if dtype is not None)

    def _table(self) -> Table:
        """The implementations of the op that mixes the tokens. The layer's `implementation` may name any of them."""
        raise NotImplementedError

    def _cache_sizes(self) -> dict[str, int]:
        """The sizes that the layer fixes for the axes of its cache and its drafts, other than the numbers of heads."""
        raise NotImplementedError

    def _projected(self, x: jax.Array, context: Context) -> Projected:
        """Applies the input's projections."""
        raise NotImplementedError

    def _mix(self, projected: Projected, cache: Cache | None, context: Context) -> tuple[jax.Array, Cache | None]:
        """The output of the heads, [batch, time, heads, dim], and the updated cache if one was given."""
        raise NotImplementedError

    def _mix_ragged(self, projected: Projected, cache: Cache, context: Context) -> tuple[jax.Array, Cache]:
        """`_mix` for `context.sequences`, which go on from the rows `context.slots`. Padding may output anything.

        A recurrent cache's `last_id` is already up to date, and `context.in_pool` tells an op which rows were empty.
        """
        raise NotImplementedError(f"{type(self).__name__} does not take cu_seqlens with a cache")

    def _verify(self, projected: Projected, cache: Cache, context: Context) -> tuple[jax.Array, Cache, Projected]:
        """The output of the heads for a draft, the cache, and the arrays that `_replay` will need.

        The cache's contents do not change. It is returned because a kernel may have taken over its buffers.
        """
        raise NotImplementedError

    def _replay(self, kept: Projected, counts: jax.Array, cache: Cache, context: Context) -> Cache:
        """The cache after each row's first `counts` tokens of a draft."""
        raise NotImplementedError

    @property
    def _window_size(self) -> int | None:
        """How many positions a causal query sees, with its own, in a layer that has a window."""
        return None

    def _check_fork(self, cache: Cache, sources: jax.Array, targets: jax.Array) -> None:
        """Raises for a fork that is already known to be bad. The arrays are as the user passed them."""
        if key_cache.keeps_tokens(cache) and key_cache.page_table_of(cache) is not None:
            paged_fork.check_table(cache, sources, targets, self._window_size)

    def _fork(self, cache: Cache, sources: jax.Array, targets: jax.Array) -> Cache:
        if key_cache.keeps_tokens(cache) and key_cache.page_table_of(cache) is not None:
            key_cache.check_table(cache)
            return cast(Cache, paged_fork.fork(cache, sources, targets, self._window_size))
        return cache_rows.copy(cache, sources, *cache_rows.valid_pairs(sources, targets, len(cache.last_id)))

    @overload
    def __call__(
        self,
        x: Float[Array, "batch time in_features"],
        segment_ids: Int[Array, "batch time"] | None = None,
        *,
        cache: None = None,
        cu_seqlens: Boundaries | None = None,
        sequence_axis: SequenceAxis | None = None,
    ) -> Float[Array, "batch time out_features"]: ...

    @overload
    def __call__(
        self,
        x: Float[Array, "batch time in_features"],
        segment_ids: Int[Array, "batch time"] | None = None,
        *,
        cache: Cache,
        slots: Int[Array, " batch"] | None = None,
        cu_seqlens: Boundaries | None = None,
        sequence_axis: SequenceAxis | None = None,
    ) -> tuple[Float[Array, "batch time out_features"], Cache]: ...

    def __call__(
        self,
        x: jax.Array,
        segment_ids: jax.Array | None = None,
        *,
        cache: Cache | None = None,
        slots: jax.Array | None = None,
        cu_seqlens: Boundaries | None = None,
        sequence_axis: SequenceAxis | None = None,
    ) -> jax.Array | tuple[jax.Array, Cache]:
        """Runs the layer.

        Args:
          x: the tokens, `[batch, time, in_features]`.
          segment_ids: a document ends where the non-zero id changes. Id 0 is padding, whose output is 0. None continues
            the cached document.
          cache: from `init_cache`, or from the last call. It remembers each row's last id, and starts a new
            document when that changes.
          slots: makes the cache a pool of any size, whose row `slots[b]` goes with row `b` of `x`. A row with a
            negative slot is skipped, and its output is 0. Slots must differ and lie within the pool: if traced ones
            do not, those rows change nothing, and their output is NaN.
          cu_seqlens: in place of `segment_ids`, for a batch of 1: `[0, end of the first sequence, end of the second,
            ...]`. Sequence `n` goes on from row `slots[n]` of the cache, or from row `n` without slots. Any may be
            empty, and later tokens are padding. If traced boundaries do not start at 0, fall or pass the end, the
            output is NaN and the cache does not change.
          sequence_axis: inside `jax.shard_map`, the mesh axis over which time is split in equal, consecutive parts, or
            a tuple of axes with the major one first. On an explicit mesh, split the arrays instead.

        Returns:
          `[batch, time, out_features]`, or that and the next cache if one was given.
        """
        return self._call(CallArrays(x, segment_ids, slots=slots, cu_seqlens=cu_seqlens), cache, sequence_axis)

    def draft(
        self, x: Float[Array, "batch time in_features"], cache: Cache, *, slots: Int[Array, " batch"] | None = None
    ) -> tuple[Float[Array, "batch time out_features"], Draft[Cache]]:
        """Runs 1 to 8 proposed tokens, which continue each row's document, and adds none of them to the cache.

        Returns:
          What a call would output, and a draft for `accept`. The draft holds the cache, so use it in its place.
        """
        return self._draft(CallArrays(x, slots=slots), cache)

    def accept(self, draft: Draft[Cache], counts: Int[Array, " batch"]) -> Cache:
        """The cache after each row's first `counts[b]` tokens of this layer's draft, as if it had seen no others.

        A row whose traced count is negative, or more than the draft's tokens, returns NaN until it is reset.
        """
        if not isinstance(draft, Draft):
            raise TypeError(f"draft must be the second result of layer.draft, got {type(draft).__name__}")
        if draft.tokens.keys() != self._draft_axes().keys():
            raise ValueError(f"draft is from another kind of layer; pass one from this {type(self).__name__}'s draft")
        batch, time, *_ = jax.tree.leaves(draft.tokens)[0].shape
        slots = self._checked_slots(draft.slots, draft.cache, batch)

        def run(layer: Self, arrays: CallArrays, cache: Cache, heads: LocalHeads) -> Cache:
            assert arrays.counts is not None and arrays.draft is not None
            is_valid = is_valid_count(arrays.counts, time)
            kept = {name: keep_or_nan(is_valid, array) for name, array in arrays.draft.items()}
            counts = keep(is_valid, arrays.counts, time)
            return layer._replay(kept, counts, cache, layer._context(arrays, cache, heads))

        arrays = CallArrays(slots=slots, counts=checked_counts("counts", counts, batch, time), draft=draft.tokens)
        return self._update(run, arrays, draft.cache)

    def reset(self, cache: Cache, slots: Int[Array, " resets"]) -> Cache:
        """The cache in which these rows are empty, whatever id comes next. A negative slot is skipped.

        A paged cache keeps its table, so give a row pages of its own before it takes a new request.
        """
        self._check_type(cache)
        if np.shape(slots) == (0,):
            return cache
        arrays = CallArrays(slots=cache_rows.checked_rows("slots", slots, len(cache.last_id), resets=None))

        def run(layer: Self, arrays: CallArrays, cache: Cache, heads: LocalHeads) -> Cache:
            assert arrays.slots is not None
            return cache_rows.reset(cache, arrays.slots)

        return self._update(run, arrays, cache)

    def fork(self, cache: Cache, sources: Int[Array, " forks"], targets: Int[Array, " forks"]) -> Cache:
        """The cache in which row `targets[n]` is a copy of row `sources[n]`, its segment id included.

        A pair with a negative entry is skipped. Targets must differ, and all rows must lie within the cache. A paged
        cache's table stays as it is: a page that both rows name at the same entry is shared, and any other is copied.
        A page that is still being written cannot be shared. If these rules are broken, NumPy arrays raise an error.
        With traced arrays, the target row returns NaN until it is reset.
        """
        self._check_type(cache)
        if np.shape(sources) == np.shape(targets) == (0,):
            return cache
        pool = len(cache.last_id)
        checked_sources = cache_rows.checked_rows("sources", sources, pool, forks=None)
        checks.integer("targets", targets, forks=checked_sources.shape[0])
        if isinstance(sources, np.ndarray) and isinstance(targets, np.ndarray):
            targets = np.where(sources < 0, sources, targets)  # A skipped pair's target may be anything.
        arrays = CallArrays(slots=pools.checked_slots("targets", targets, None, pool), sources=checked_sources)

        def run(layer: Self, arrays: CallArrays, cache: Cache, heads: LocalHeads) -> Cache:
            assert arrays.sources is not None and arrays.slots is not None
            return layer._fork(cache, arrays.sources, arrays.slots)

        forked = self._update(run, arrays, cache)
        self._check_fork(cache, sources, targets)
        return forked

    def _update(
        self, function: Callable[[Self, CallArrays, Cache, LocalHeads], Cache], arrays: CallArrays, cache: Cache
    ) -> Cache:
        """Runs a method whose only result is the cache."""

        def run(layer: Self, arrays: CallArrays, cache: Cache, heads: LocalHeads) -> Cache:
            return _with_dtypes_of(cache, function(layer, arrays, layer._checked_cache(arrays, cache), heads))

        return self._on_shards(run, arrays, cache, lambda axes: axes.cache)

    def _call(
        self, arrays: CallArrays, cache: Cache | None, sequence_axis: SequenceAxis | None
    ) -> jax.Array | tuple[jax.Array, Cache]:
        def run(
            layer: Self, arrays: CallArrays, given: Cache | None, heads: LocalHeads
        ) -> tuple[Array, Cache | None, dict[str, Array]]:
            cache = None if given is None else layer._checked_cache(arrays, given)
            context = layer._context(arrays, cache, heads)._replace(sequence_axis=sequence_axis)
            x = layer._input(arrays, context)
            if cache is not None and context.sequences is not None:
                mixed, cache = layer._mix_sequences(x, cache, context)
            elif cache is not None and arrays.segment_ids is not None and (x.shape[1] != 1 or sequence_axis):
                mixed, cache = layer._mix_isolated(x, cache, PackedRows.of(arrays.segment_ids, sequence_axis), context)
            else:
                mixed, cache = layer._mix(layer._projected(x, context), cache, context)
            return layer._output(mixed, arrays, context), _with_dtypes_of(given, cache), context.sown

        arrays = self._checked_call(arrays, cache, sequence_axis)
        sequence_axis = checks.sequence_axis(sequence_axis)
        time_axis = sharding.explicit_time_axis(
            sequence_axis, (arrays.x, arrays.segment_ids, arrays.positions, arrays.key_range)
        )
        sequence_axis = sequence_axis or time_axis
        y, next_cache, sown = self._on_shards(
            run, arrays, cache, lambda axes: (axes.x, axes.cache, axes.sown), splits_time=time_axis is not None
        )
        for name, value in sown.items():
            self.sow(nnx.Intermediate, name, value)
        return y if next_cache is None else (y, next_cache)

    def _mix_sequences(self, x: jax.Array, cache: Cache, context: Context) -> tuple[jax.Array, Cache]:
        """Projects and mixes a ragged batch. The result may have more padding, which spares XLA's own copies."""
        assert context.sequences is not None
        if context.positions is None and not context.logit_options:
            x = resize(x, {1: round_up(x.shape[1], ALIGNED_ROWS)})
            context = context._replace(sequences=context.sequences.padded(x.shape[1]))
        if not key_cache.keeps_tokens(cache):
            cache, context = cache_rows.opened(cache, context)
        return self._mix_ragged(self._projected(x, context), cache, context)

    def _mix_isolated(
        self, x: jax.Array, cache: Cache, packed: PackedRows, context: Context
    ) -> tuple[jax.Array, Cache | None]:
        """Projects and mixes, so that no inf or NaN of an earlier document reaches a later one."""
        x, is_bad = zero_non_finite(x, packed.is_earlier)
        projected = self._projected(x, context)
        if x.dtype == jnp.float16:  # Its range is so small that the projection of a finite token may overflow.
            projected, overflows = zero_non_finite(projected, packed.is_earlier)
            is_bad |= overflows
        is_bad_cache = jnp.zeros_like(packed.has_several)
        if state := pools.take_rows(cache_rows.recurrent_state(cache), context.slots):
            # The cached document ends within this call, so a row whose state is bad can be marked as empty.
            is_bad_cache = has_non_finite(state, axes=1)
            if context.heads.axes:
                is_bad_cache = lax.psum(is_bad_cache.astype(jnp.int32), context.heads.axes) > 0
            cached_id = pools.take_rows(cache.last_id, context.slots)
            continues, _ = continuation_of(cached_id, context.segment_ids, context.sequence_axis)
            is_bad_cache &= continues & packed.has_several
            last_id = pools.put_rows(cache.last_id, context.slots, keep(~is_bad_cache, cached_id, 0))
            cache = cache_rows.replaced(cache, {"last_id": last_id})
        mixed, next_cache = self._mix(projected, cache, context)
        return packed.nan_from_first(is_bad, is_bad_cache, mixed), next_cache

    def _draft(self, arrays: CallArrays, cache: Cache) -> tuple[jax.Array, Draft[Cache]]:
        def run(layer: Self, arrays: CallArrays, given: Cache, heads: LocalHeads) -> tuple[Array, Cache, Projected]:
            cache = layer._checked_cache(arrays, given)
            context = layer._context(arrays, cache, heads)
            mixed, cache, kept = layer._verify(layer._projected(layer._input(arrays, context), context), cache, context)
            return layer._output(mixed, arrays, context), _with_dtypes_of(given, cache), kept

        self._check_type(cache)
        arrays = self._checked_call(arrays, cache)
        assert arrays.x is not None
        if (time := arrays.x.shape[1]) > MOST_DRAFT_TOKENS:
            raise ValueError(f"A draft takes 1 to {MOST_DRAFT_TOKENS} tokens, and x has {time}")
        y, cache, kept = self._on_shards(run, arrays, cache, lambda axes: (axes.x, axes.cache, axes.draft))
        return y, Draft(cache, kept, arrays.slots)

    def _context(self, arrays: CallArrays, cache: Cache | None, heads: LocalHeads) -> Context:
        slots = arrays.slots
        pool = 0 if cache is None else cache.last_id.shape[0]
        sequences = None
        if arrays.x is not None and arrays.cu_seqlens is not None:
            if cache is not None and slots is None:
                slots = jnp.arange(pool, dtype=jnp.int32)
            sequences = Sequences.of(arrays.cu_seqlens, arrays.x.shape[1], slots, pool)
            slots = sequences.slots
        elif slots is not None:
            slots = keep(pools.are_valid(slots, pool), slots, -1)
        backend = None
        if cache is not None:
            tokens = arrays.x if arrays.draft is None else jax.tree.leaves(arrays.draft)[0]
            assert tokens is not None
            backend = self._kernel_backend(tokens)
        logit_options = {"mask": arrays.mask, "bias": arrays.bias, "key_range": arrays.key_range}
        return Context(
            arrays.segment_ids,
            arrays.positions,
            slots,
            sequence_axis=None,
            heads=heads,
            choice=Choice(implementation=self.implementation, interpret=self.interpret),
            decode_backend=backend,
            sequences=sequences,
            logit_options={name: value for name, value in logit_options.items() if value is not None},
            sown={},
        )

    def _kernel_backend(self, tokens: jax.Array) -> Backend | None:
        """That of the kernels in `pallas_attn.decode`, or None if plain JAX must do their work."""
        compiler = next((row.compiler for row in self._table() if row.name == self.implementation), None)
        return backend_for(tokens, self, compiler, self.interpret)

    def _dtype_for(self, arrays: CallArrays) -> DTypeLike:
        assert arrays.x is not None
        if self.dtype is not None:
            return self.dtype
        return arrays.x.dtype if arrays.x.dtype == self._out_kernel().dtype else jnp.float32

    def _input(self, arrays: CallArrays, context: Context) -> jax.Array:
        assert arrays.x is not None
        real = None if arrays.segment_ids is None else arrays.segment_ids != 0
        if context.sequences is not None:
            real = context.sequences.is_real[None]
        return keep(real, arrays.x).astype(self._dtype_for(arrays))

    def _output(self, mixed: jax.Array, arrays: CallArrays, context: Context) -> jax.Array:
        mixed = mixed.astype(self._dtype_for(arrays))
        y = out_of_heads(mixed, self.out, context.heads.axes, context.decode_backend)
        if context.sequences is not None:
            y = resize(y, {1: len(context.sequences.offsets)})
            return keep_or_nan(context.sequences.is_sound[None], keep(context.sequences.is_real[None], y))
        if arrays.segment_ids is not None:
            y = keep(arrays.segment_ids != 0, y)
        if arrays.slots is not None and context.slots is not None:
            is_valid = (arrays.slots < 0) | (context.slots >= 0)
            y = keep_or_nan(is_valid, keep(context.slots >= 0, y))
        return y

    def _checked_call(
        self, arrays: CallArrays, cache: Cache | None, sequence_axis: SequenceAxis | None = None
    ) -> CallArrays:
        x = checks.floating("x", arrays.x, batch=None, time=None, features=self.in_features)
        batch, time, _ = x.shape
        segment_ids = arrays.segment_ids
        if segment_ids is not None:
            segment_ids = checks.ids("segment_ids", segment_ids, batch=batch, time=time)
        positions = arrays.positions
        if positions is not None:
            positions, is_exact = self._checked_positions(positions, batch, time)
            x = keep_or_nan(is_exact, x)
        if cache is None and arrays.slots is not None:
            raise ValueError("slots needs a cache, whose rows they name; pass cache=layer.init_cache(...)")
        boundaries = None
        if arrays.cu_seqlens is not None:
            if sequence_axis is not None or sharding.explicit_time_axis(None, x):
                raise ValueError("cu_seqlens cannot be given with sequence_axis or with split time; pass segment_ids")
            boundaries = checked_cu_seqlens(arrays.cu_seqlens, batch, time, segment_ids=segment_ids)
        slots = None
        if cache is not None:
            rows, counted = (batch, "x has") if boundaries is None else (len(boundaries) - 1, "cu_seqlens needs")
            slots = self._checked_slots(arrays.slots, cache, rows, counted)
        return arrays._replace(x=x, segment_ids=segment_ids, positions=positions, slots=slots, cu_seqlens=boundaries)

    def _checked_positions(self, given: jax.Array, batch: int, time: int) -> tuple[jax.Array, jax.Array | None]:
        return _checked_positions(given, batch, time)

    def _checked_slots(
        self, slots: jax.Array | None, cache: Cache, batch: int, counted: str = "x has"
    ) -> jax.Array | None:
        self._check_type(cache)
        rows = cache.last_id.shape[0]
        if slots is not None:
            return pools.checked_slots("slots", slots, batch, rows)
        if rows != batch:
            raise ValueError(f"cache has {rows} rows, and {counted} {batch}; use init_cache({batch}), or pass slots")
        return None

    def _checked_cache(self, arrays: CallArrays, cache: Cache) -> Cache:
        """Kernels write to a cache in place, so neither it nor a draft may come from a layer of another shape."""
        sizes = {"heads": self._out_kernel().shape[0], **self._cache_sizes()}
        if (key_heads := self._key_heads()) is not None:
            sizes["key_heads"] = key_heads.local

        def checked(path: KeyPath, array: jax.Array, names: str) -> jax.Array:
            name = sharding.name_of(path)
            array = _checked_field(name, array, {axis: sizes.get(axis) for axis in names.split()}, self._cache_dtypes)
            sizes.update(zip(names.split(), array.shape, strict=True))  # Later fields must have the same sizes.
            return array

        axes = self._axes_of(arrays, cache)
        named = {"cache": cache, "draft": arrays.draft}
        return jax.tree.map_with_path(checked, named, {"cache": axes.cache, "draft": axes.arrays.draft})["cache"]


def _check_dtype(name: str, dtype: DTypeLike | None, supported: tuple[DTypeLike, ...] = checks.FLOATS) -> None:
    *others, last = (jnp.dtype(dtype).name for dtype in supported)
    problem = f"{name} must be {', '.join(others)} or {last}, got"
    try:
        is_supported = dtype is None or jnp.dtype(dtype) in supported
    except TypeError as error:
        raise TypeError(f"{problem} {dtype!r}") from error
    if not is_supported:
        raise TypeError(f"{problem} {jnp.dtype(dtype)}")


def _checked_field(
    name: str, value: jax.Array, axes: dict[str, int | None], dtypes: tuple[DTypeLike, ...]
) -> jax.Array:
    """One array of a cache or a draft. Integers become int32, and `_with_dtypes_of` turns them back."""
    if name == "cache.page_table":
        return checks.integer(name, value, **axes)
    if name in ("cache.length", "cache.last_id"):
        array = checks.integer(name, value, **axes)
        if value.dtype not in (jnp.int32, jnp.int64):
            raise TypeError(f"{name} must be int32 or int64, got {value.dtype}; cast it with astype(jnp.int32)")
        return array
    if name == "cache.is_token":
        array = checks.shaped(name, value, **axes)
        if array.dtype != bool:
            raise TypeError(f"{name} must be boolean, got {array.dtype}")
        return array
    array = checks.shaped(name, value, **axes)
    _check_dtype(name, array.dtype, dtypes)
    return array


def _with_dtypes_of(given: Tree, cache: Tree) -> Tree:
    """A cache comes back in the dtypes that it went in with, so that it can be donated and carried through a loop."""
    return jax.tree.map(lambda old, new: new.astype(jax.dtypes.canonicalize_dtype(old.dtype)), given, cache)


def _checked_positions(given: jax.Array, batch: int, time: int) -> tuple[jax.Array, jax.Array | None]:
    """The positions as int32 [batch, time], and whether each was within that range, if their dtype has a wider one."""
    rows = checks.broadcasting("positions", given, batch=batch, time=time).shape[0]
    positions = checks.integer("positions", given.reshape(rows, -1), batch=rows, time=time)
    limits = jnp.iinfo(jnp.int32)
    if isinstance(given, np.ndarray) and not limits.min <= int(given.min()) <= int(given.max()) <= limits.max:
        raise ValueError(f"positions must fit int32, got values from {given.min()} to {given.max()}")
    is_exact = None
    if not isinstance(given, np.ndarray) and jnp.iinfo(given.dtype).max > limits.max:
        is_exact = jnp.broadcast_to(positions.astype(given.dtype) == given.reshape(rows, -1), (batch, time))
    return jnp.broadcast_to(positions, (batch, time)), is_exact
