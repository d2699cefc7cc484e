"""What is particular to `LatentAttention`: its two forms, its loaders, and the memory of a chunk."""

import json
import warnings

import chex
import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import pallas_attn as pa
from tests.flax.layers import LatentAttention, cache_for, layer_of, nnx, shaken, tokens, with_lora
from tests.flax.models import stored_config, tiny_model
from tests.flax.test_from_hf import TIME, exact_projections, load_into, observed, whole_and_decoded  # noqa: F401
from tests.flax.test_serving import pool_for, with_own_pages
from tests.sharding.problems import collectives_in, mesh_of
from tests.support.compiling import absent_devices, compile_lowered, lower_for, targeting
from tests.support.running import ON_GPU, ids_from

pytestmark = pytest.mark.flax
forms = pytest.importorskip("pallas_attn.flax.cache.latent_attention")


def test_a_long_chunk_expands_the_cache_one_block_at_a_time(monkeypatch):
    """The rows differ in length, one goes on into a new document, and the last has lost a page."""
    monkeypatch.setattr(forms, "LONG_CHUNK", 4)
    monkeypatch.setattr(forms, "SMALLEST_BLOCK", 1)
    layer, x = shaken(layer_of("latent")), tokens(3, 24)
    ids = ids_from([(1, 24)], [(0, 9), (1, 11), (2, 4)], [(1, 24)])
    first = with_own_pages(pool_for(layer, 32, 8, rows=3))

    def in_chunks(layer, x):
        def chunk(cache, inputs):
            x, ids, table = inputs
            return layer(x, ids, cache=cache._replace(page_table=table))[::-1]

        tables = np.stack([first.page_table] * 4)
        tables[3, 2, 1] = -1
        _, y = jax.lax.scan(
            chunk, first, (*(a.reshape(3, 4, 6, *a.shape[2:]).swapaxes(0, 1) for a in (x, ids)), tables)
        )
        return y.swapaxes(0, 1).reshape(x.shape)

    got, want = np.asarray(jax.jit(in_chunks)(layer, x)), np.asarray(jax.jit(lambda: layer(x, ids))())
    pa.testing.assert_close((got[:2], got[2, :18]), (want[:2], want[2, :18]))
    assert np.isnan(got[2, 18:]).all()


def test_a_gradient_passes_through_the_cache_beside_kernels_that_have_none(monkeypatch):
    monkeypatch.setattr(forms, "LONG_CHUNK", 4)
    layer, x = shaken(layer_of("latent", implementation="triton", interpret=not ON_GPU)), tokens(1, 9)

    def in_pieces(x):
        cache = jax.lax.stop_gradient(layer(x[:, :4], cache=cache_for(layer, 1))[1])
        chunk, cache = layer(x[:, 4:8], cache=cache)
        return chunk.sum() + layer(x[:, 8:], cache=cache)[0].sum()

    plain = shaken(layer_of("latent", implementation="reference"))
    want = jax.jit(jax.grad(lambda x: plain(x)[:, 4:].sum()))(x)
    pa.testing.assert_close(jax.jit(jax.grad(in_pieces))(x)[:, 4:], want[:, 4:])


@pytest.mark.triton
def test_explain_names_the_op_of_each_form():
    layer = jax.eval_shape(lambda: layer_of("latent", kv_rank=636, dtype="bfloat16", implementation="triton"))
    cache = jax.eval_shape(lambda: layer.init_cache(2, 64))
    with targeting(90):
        assert pa.explain(layer, tokens(2, 64)).chosen == "triton"
        assert "latents of up to 576 columns" in pa.explain(layer, tokens(2, 1), cache=cache).declined["triton"]


@pytest.mark.compiles
@pytest.mark.whole_program
@pytest.mark.triton
def test_a_chunks_memory_does_not_follow_the_cache():
    """Expanded, this cache would take 10 GiB."""
    options = {"dtype": "bfloat16", "param_dtype": "bfloat16", "implementation": "triton"}
    layer = jax.eval_shape(lambda: LatentAttention(16, 256, 2048, **options, rngs=nnx.Rngs(0)))
    cache = jax.eval_shape(lambda: layer.init_paged_cache(1, 2**20, pages=2**14, page_size=64))
    x = jax.ShapeDtypeStruct((1, 512, 256), "bfloat16")
    lowered = lower_for(90, lambda layer, x, cache: layer(x, cache=cache), layer, x, cache, donate_argnums=2)
    assert compile_lowered(90, lowered).get_compiled_memory_stats().temp_size_in_bytes < 2**26


@pytest.mark.compiles
@pytest.mark.eight_gpus
@pytest.mark.triton
def test_with_split_heads_a_draft_and_its_acceptance_copy_no_pool():
    layer = layer_of("latent", dtype="bfloat16", implementation="triton")
    mesh = mesh_of(AxisType.Explicit, absent_devices(90, 8), model=4)
    arguments = layer, tokens(2, 3), jax.eval_shape(lambda: layer.init_paged_cache(2, 64, pages=2**16, page_size=16))
    specs = (
        layer.partition_specs("model", mesh=mesh),
        PartitionSpec(),
        layer.cache_specs(None, "model", mesh=mesh, paged=True),
    )
    arguments = jax.tree.map(
        lambda x, spec: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec)), arguments, specs
    )

    def speculate(layer, x, cache):
        y, draft = layer.draft(x, cache)
        return y, layer.accept(draft, np.int32([1, 3]))

    compiled = jax.jit(speculate, donate_argnums=2).lower(*arguments).compile({"xla_gpu_autotune_level": 0})
    assert collectives_in(compiled.as_text()) == {"all-reduce"} and "latent_attend" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kv_rank": 0}, "kv_rank must be at least 1"),
        ({"query_rank": 1.5}, "query_rank must be a Python int"),
        ({"rope_dim": 3}, "an even rope_dim"),
        ({"rope_dim": 0}, "pass rope_base=None"),
        ({"rope_base": None}, "rope_scaling and rope_interleave need a rope_base"),
        ({"position_scale": 0.1}, r"position_scale must be a pair \(beta, length\)"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        layer_of("latent", **options)


def test_a_cache_that_it_cannot_use_is_refused():
    layer = layer_of("latent")
    with pytest.raises(TypeError, match="dtype must be bfloat16, float16 or float32, got float8_e4m3fn"):
        layer.init_cache(1, 8, dtype="float8_e4m3fn")
    with pytest.raises(ValueError, match=r"cache.latents must have shape \[batch, keys, latent=14\]"):
        layer(tokens(1, 1), cache=cache_for(layer_of("latent", kv_rank=12), 1))
    with pytest.raises(ValueError, match="A cache needs causal=True"):
        layer_of("latent", causal=False).init_cache(1, 8)


# Hugging Face

SIZES = {
    "num_key_value_heads": 4,
    "head_dim": 6,
    "kv_lora_rank": 10,
    "q_lora_rank": 14,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 6,
    "v_head_dim": 8,
    "first_k_dense_replace": 2,
}
YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 8, "mscale": 0.9, "mscale_all_dim": 0.707}
MISTRAL = {"head_dim": 18, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3, "partial_rotary_factor": 1 / 3}}
KIMI = {"q_lora_rank": None, "layer_types": ["full_attention"] * 2, "mla_use_nope": True}
MODULES = {
    "deepseek_v2": ("deepseek_v2", {"q_lora_rank": None, "rope_scaling": YARN, "attention_bias": True}),
    "deepseek_v3": ("deepseek_v3", {"rope_scaling": YARN, "rope_theta": 100.0, "attention_bias": True}),
    "glm4_moe_lite": ("glm4_moe_lite", {"rope_interleave": False, "mlp_layer_types": ["dense"] * 2}),
    "kimi_linear": ("kimi_linear", KIMI),
    "mistral4": ("mistral4", MISTRAL),
}


def loaded(model_type, options):
    model = tiny_model(model_type, **SIZES | options)
    module, x, want = observed(model, 1)
    config = json.loads(model.config.to_json_string())
    with warnings.catch_warnings(action="error"):
        return model, config, LatentAttention.from_hf(config, module.state_dict(), layer_index=1), x, want


@pytest.mark.parametrize(("model_type", "options"), MODULES.values(), ids=MODULES)
def test_a_module_of_each_family(model_type, options):
    model, config, layer, x, want = loaded(model_type, options)
    pa.testing.assert_close(whole_and_decoded(layer, x), (want, want), limit=1e-4)
    weights = {name: weight.numpy() for name, weight in model.base_model.layers[1].self_attn.state_dict().items()}
    for each in config, stored_config(model_type, **SIZES | options):
        chex.assert_trees_all_equal(layer.to_hf(each), weights)


def test_transformers_gives_our_output_after_fine_tuning_with_lora_and_at_other_positions():
    torch = pytest.importorskip("torch")
    model, config, layer, _, _ = loaded(*MODULES["mistral4"])
    layer = shaken(with_lora(layer))
    load_into(model.base_model.layers[1].self_attn, layer.to_hf(config))
    positions = 5 + np.arange(TIME)[None]
    _, x, want = observed(model, 1, position_ids=torch.from_numpy(positions))
    pa.testing.assert_close(jax.jit(lambda: layer(x, positions=positions))(), want, limit=1e-4)


@pytest.mark.parametrize("model_type", MODULES)
def test_every_default_is_that_of_transformers(model_type):
    transformers = pytest.importorskip("transformers", reason="needs transformers")
    filled = transformers.AutoConfig.for_model(model_type).to_dict()
    layers = [
        LatentAttention._abstract(LatentAttention._describe(c, None, ())) for c in (filled, {"model_type": model_type})
    ]
    assert layers[0]._settings() == layers[1]._settings()


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("deepseek_v32", {}, "model_type must be one of deepseek_v2, "),
        ("deepseek_v3", {"index_topk": 2048}, "config's index_topk must be None"),
        ("deepseek_v3", {"num_key_value_heads": 1}, "config's num_key_value_heads must be 128"),
        ("deepseek_v3", {"partial_rotary_factor": 0.5}, "config's partial_rotary_factor must be 1"),
        ("deepseek_v3", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type='dynamic' is not supported"),
        ("deepseek_v2", {"rope_interleave": False}, "config's rope_interleave must be True"),
        ("kimi_linear", {"mla_use_nope": False}, "config's mla_use_nope must be True"),
        ("kimi_linear", {"layer_types": ["linear_attention"]}, "layer_index=0 is linear_attention"),
        ("mistral4", {"rope_parameters": YARN}, "rope_parameters lacks llama_4_scaling_beta"),
        ("mistral4", MISTRAL, "partial_rotary_factor must be qk_rope_head_dim's share"),
    ],
)
def test_what_the_layer_cannot_honour_is_named(model_type, changes, message):
    config = {"model_type": model_type, "layer_types": ["full_attention"]} | changes
    with pytest.raises(ValueError, match=message):
        LatentAttention.from_hf(config, {}, layer_index=0)
