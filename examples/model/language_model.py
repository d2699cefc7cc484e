"""The block and the model. A block's mixer is one of pallas_attn's layers, which the names of its weights pick."""

import functools
import math
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

import pallas_attn
from examples.model.experts import Mixture
from examples.model.files import Files
from examples.model.parts import Linear, Mlp, Norm, activation_of, parameter, times_in_float32
from pallas_attn.flax import Attention, GatedDeltaNet, KimiDeltaAttention, LatentAttention, Mamba2

Cache = Any  # Each kind of layer has its own.

# A weight that only this kind of layer has, in the order in which they are tried.
_MIXERS: dict[str, Any] = {
    "linear_attn.A_log": GatedDeltaNet,
    "mamba.A_log": Mamba2,
    "self_attn.A_log": KimiDeltaAttention,
    "self_attn.forget_gate.A_log": KimiDeltaAttention,
    "self_attn.kv_b_proj.weight": LatentAttention,
}


class NormNames(NamedTuple):
    """Which of a block's norms stands at each place."""

    before_mixer: str | None
    after_mixer: str | None
    before_mlp: str | None
    after_mlp: str | None


_LLAMA = NormNames("input_layernorm", None, "post_attention_layernorm", None)
_OLMO = NormNames(None, "post_attention_layernorm", None, "post_feedforward_layernorm")
_GEMMA = _OLMO._replace(before_mixer="input_layernorm", before_mlp="pre_feedforward_layernorm")


def check_config(files: Files) -> None:
    """Checks what this model reads of the config. `from_hf` checks what the layers read."""
    activation_of(files)
    if (layers := files.settings.num_hidden_layers) < 1:
        raise ValueError(f"config's num_hidden_layers must be positive, got {layers}")
    for option in "hidden_size_per_layer_input", "enable_moe_block":  # of some Gemma 4 models
        if getattr(files.settings, option, None):
            raise ValueError(f"config's {option} is set, and this model does not have that part")
    if files.outer_settings.model_type == "gemma3" and files.settings.final_logit_softcapping:
        warnings.warn(
            "config's final_logit_softcapping is honoured, but transformers ignores it in a multimodal Gemma 3. "
            "Remove it to get transformers' logits",
            stacklevel=1,
        )


class Block(nnx.Module):
    def __init__(self, files: Files, index: int, dtype: DTypeLike, param_dtype: DTypeLike, **options: Any) -> None:
        name = f"model.layers.{index}"
        mark = next((mark for mark in _MIXERS if files.has(f"{name}.{mark}")), "self_attn.")
        self.mixer_name = mark.split(".")[0]
        weights = files.module(f"{name}.{self.mixer_name}")
        options |= {"layer_index": index, "dtype": dtype, "param_dtype": param_dtype}
        self.mixer = _MIXERS.get(mark, Attention).from_hf(files.config, weights, **options)
        is_dense = files.has(f"{name}.mlp.down_proj.weight")
        self.mlp = (Mlp if is_dense else Mixture)(files, f"{name}.mlp", param_dtype)

        is_olmo = files.has(f"{name}.{_OLMO.after_mlp}.weight")
        self.norm_names = _GEMMA if files.family.scaling == "gemma" else _OLMO if is_olmo else _LLAMA
        for norm in filter(None, self.norm_names):
            setattr(self, norm, Norm(files, f"{name}.{norm}"))
        self.branch_factor = files.settings.residual_multiplier if files.family.scaling == "granite" else 1.0
        scalar = f"{name}.layer_scalar"  # Gemma 4's, which is not trained
        self.layer_scalar = parameter(files.weight(scalar, 1), jnp.float32) if files.has(scalar) else None
        files.check_all_read(name)

    def init_cache(self, batch: int, capacity: int) -> Cache:
        if isinstance(self.mixer, Attention) and isinstance(self.mixer.window, int):
            capacity = min(
                capacity, 8 * math.ceil(self.mixer.window / 8)
            )  # a ring, in the multiples that Hopper prefers
        keeps_keys = isinstance(self.mixer, Attention | LatentAttention)
        return self.mixer.init_cache(batch, capacity) if keeps_keys else self.mixer.init_cache(batch)

    def _norm(self, name: str | None, x: jax.Array) -> jax.Array:
        return x if name is None else getattr(self, name)(x)

    def _after_mixer(self, x: jax.Array, mixed: jax.Array) -> jax.Array:
        names = self.norm_names
        x += self.branch_factor * self._norm(names.after_mixer, mixed)
        x += self.branch_factor * self._norm(names.after_mlp, self.mlp(self._norm(names.before_mlp, x)))
        return x if self.layer_scalar is None else x * jax.lax.stop_gradient(self.layer_scalar[...]).astype(x.dtype)

    # Both calls are jitted, so that all blocks of one kind are traced once.

    @jax.jit
    @functools.partial(jax.checkpoint, policy=pallas_attn.checkpoint_policy)
    def __call__(self, x: jax.Array, segment_ids: jax.Array | None) -> jax.Array:
        """For training. The backward pass computes the block again, apart from its attention."""
        return self._after_mixer(x, self.mixer(self._norm(self.norm_names.before_mixer, x), segment_ids))

    @functools.partial(jax.jit, donate_argnums=2)
    def cached(self, x: jax.Array, cache: Cache, cu_seqlens: jax.Array | None = None) -> tuple[jax.Array, Cache]:
        """Row n of x continues row n of the cache. With `cu_seqlens`, sequence n of x's one row does."""
        slots = None if cu_seqlens is None else jnp.arange(len(cu_seqlens) - 1)
        normed = self._norm(self.norm_names.before_mixer, x)
        mixed, cache = self.mixer(normed, cache=cache, slots=slots, cu_seqlens=cu_seqlens)
        return self._after_mixer(x, mixed), cache


class LanguageModel(nnx.Module):
    """It computes in `dtype`, and keeps its matrices in `param_dtype`. `options` go to the layers' `from_hf`."""

    def __init__(self, files: Files, dtype: DTypeLike, param_dtype: DTypeLike | None = None, **options: Any) -> None:
        check_config(files)
        settings, scaling = files.settings, files.family.scaling
        param_dtype = param_dtype or dtype
        self.dtype = dtype
        embedding, head = _embedding_and_head(files)
        self.embed_tokens = Linear(embedding, None, param_dtype)
        self.lm_head = None if head is None else Linear(head, None, param_dtype)
        layers = range(settings.num_hidden_layers)
        self.layers = nnx.List([Block(files, index, dtype, param_dtype, **options) for index in layers])
        self.norm = Norm(files, "model.norm")

        self.embedding_factor, self.logit_divisor, self.logit_cap = 1.0, 1.0, None
        if scaling == "gemma":
            self.embedding_factor, self.logit_cap = settings.hidden_size**0.5, settings.final_logit_softcapping
        elif scaling == "granite":
            self.embedding_factor, self.logit_divisor = settings.embedding_multiplier, settings.logits_scaling

    def check_tokens(self, largest: int) -> None:
        """JAX would clamp the index of a token that the model lacks, without a word."""
        if largest >= (vocabulary := len(self.embed_tokens.weight)):
            raise ValueError(f"The text has the token {largest}, but the model has only {vocabulary} embeddings")

    def init_cache(self, batch: int, capacity: int) -> list[Cache]:
        """One for each block. A `scan` over stacked caches would copy them all for every token."""
        return [block.init_cache(batch, capacity) for block in self.layers]

    def embed(self, tokens: jax.Array) -> jax.Array:
        return self.embed_tokens.weight[tokens].astype(self.dtype) * self.embedding_factor

    def logits(self, x: jax.Array) -> jax.Array:
        """In float32, from the last block's output."""
        head = self.embed_tokens if self.lm_head is None else self.lm_head
        logits = times_in_float32(self.norm(x), head.weight[...]) / self.logit_divisor
        return logits if self.logit_cap is None else self.logit_cap * jnp.tanh(logits / self.logit_cap)

    def __call__(self, tokens: jax.Array, segment_ids: jax.Array | None = None) -> jax.Array:
        """The last block's output for packed rows, [batch, time, features]."""
        x = _split_by_rows(self.embed(tokens))
        for block in self.layers:
            x = _split_by_rows(block(x, segment_ids))
        return x


def _split_by_rows(x: jax.Array) -> jax.Array:
    """On a mesh, this makes XLA gather each block's weights, and leave every row's activations on one device."""
    axes = jax.sharding.get_abstract_mesh().axis_names
    return jax.lax.with_sharding_constraint(x, PartitionSpec(axes)) if axes else x


def _embedding_and_head(files: Files) -> tuple[np.ndarray, np.ndarray | None]:
    """Tied weights are stored under either name or under both. If the two differ, each is used, as in transformers."""
    names = ["model.embed_tokens.weight", "lm_head.weight"]
    is_tied = files.settings.tie_word_embeddings or getattr(files.outer_settings, "tie_word_embeddings", False)
    if is_tied:
        names = list(filter(files.has, names)) or names[:1]
    arrays = [files.weight(name, files.settings.vocab_size, files.settings.hidden_size) for name in names]
    return arrays[0], None if is_tied and (len(arrays) == 1 or np.array_equal(arrays[0], arrays[1])) else arrays[1]
