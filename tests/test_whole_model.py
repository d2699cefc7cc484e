"""The whole model of examples/, against transformers: its logits, generation, fine-tuning and saving."""

import functools
import json
import re
import string
import types

import jax
import numpy as np
import pytest

import pallas_attn as pa
from tests.flax.models import tiny_config, tiny_model, with_drawn_weights

for name in "flax", "optax", "platformdirs", "torch", "transformers":
    pytest.importorskip(name, reason="needs the examples extra and torch")

import tokenizers  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from safetensors.torch import load_file, save_file  # noqa: E402

from examples import documents, finetune, generate  # noqa: E402
from examples.model import decoding, saving  # noqa: E402
from examples.model.families import FAMILIES  # noqa: E402
from examples.model.files import Files  # noqa: E402
from examples.model.language_model import LanguageModel  # noqa: E402
from examples.model.texts import Texts  # noqa: E402

pytestmark = pytest.mark.flax
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

_TWO_OF_FOUR = {"num_experts": 4, "num_experts_per_tok": 2}
_LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
_GROUPED = {"num_local_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 8, "n_group": 4, "topk_group": 2}
_GRANITE = {"embedding_multiplier": 2.0, "residual_multiplier": 0.4, "logits_scaling": 3.0}
OPTIONS = {
    "llama": {"mlp_bias": True, "attention_bias": True},
    "gemma2": {"final_logit_softcapping": 20.0},
    "gemma4_text": {"hidden_size_per_layer_input": 0, "global_head_dim": 16},
    "granite": _GRANITE,
    "granitemoehybrid": _GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": _TWO_OF_FOUR | {"norm_topk_prob": False},
    "qwen3_next": _TWO_OF_FOUR | {"mlp_only_layers": [1]},
    "qwen3_5_moe_text": _TWO_OF_FOUR,
    "deepseek_v3": _LATENT | _GROUPED | {"head_dim": 8, "q_lora_rank": 8, "first_k_dense_replace": 1},
    "kimi_linear": _LATENT
    | _GROUPED
    | {"layer_types": ["linear_attention", "full_attention"], "linear_num_heads": 2, "linear_head_dim": 8},
}
# These also generate, and are saved again. Between them they have every kind of cache and every layout of weights.
THOROUGHLY = "llama", "qwen3_next", "kimi_linear", "granitemoehybrid", "olmo_hybrid"


@pytest.fixture(autouse=True)
def as_users_run():
    with jax.numpy_dtype_promotion("standard"), jax.default_matmul_precision("highest"):
        yield


def save_tokenizer(folder, **last_call):
    """Words w0 to w50, of which the tiny models lack the last. A saved tokenizer keeps its last call's settings."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{number}": number for number in range(51)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "w1 {% for message in messages %}{{ message.content }} {% endfor %}w2"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", chat_template=template)
    tokenizer("w1", **last_call)
    tokenizer.save_pretrained(folder)


def saved(theirs, folder):
    """In bfloat16 and in shards, as models are published. It returns what transformers loads from there."""
    for name, buffer in theirs.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            buffer.uniform_(0.3, 1)
    theirs.bfloat16().save_pretrained(folder, max_shard_size="8KB")
    save_tokenizer(folder)
    return loaded(type(theirs), folder)


def loaded(kind, folder):
    theirs, report = kind.from_pretrained(
        folder, dtype="float32", attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return theirs.requires_grad_(False)


def inventory(folder):
    """Each file, with its weights' names, dtypes and shapes, or else with its bytes."""
    return {
        path.name: {name: (x.dtype, x.shape) for name, x in load_file(path).items()}
        if path.suffix == ".safetensors"
        else path.read_bytes()
        for path in folder.iterdir()
    }


def logits_of(theirs, tokens):
    return theirs(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def load(folder):
    return LanguageModel(Files(str(folder)), "float32")


def assert_generates_as(theirs, ours, prompts, count, chunk=8):
    steps = jax.device_get(list(decoding.steps(ours, prompts, count, chunk=chunk, context=64)))
    rows = np.concatenate([step.tokens for step in steps], 1).tolist()
    for index, (prompt, row) in enumerate(zip(prompts, rows, strict=True)):
        want = logits_of(theirs, prompt + row[:-1])[len(prompt) - 1 :]
        pa.testing.assert_close(np.stack([step.logits[index] for step in steps]), want, limit=1e-4)
        assert row == want.argmax(-1).tolist()
    return rows


@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_model_agrees_with_transformers(family, tmp_path):
    theirs = saved(tiny_model(family, **OPTIONS.get(family, {})), tmp_path / "model")
    files = Files(str(tmp_path / "model"))
    ours, prompt = LanguageModel(files, "float32"), list(range(3, 15))
    saving.check_model(ours, files, tmp_path / "out")
    if family not in THOROUGHLY:
        logits = jax.jit(lambda model, tokens: model.logits(model(tokens)))(ours, np.int32([prompt]))
        pa.testing.assert_close(logits[0], logits_of(theirs, prompt), limit=1e-4)
        return
    assert_generates_as(theirs, ours, [prompt, [9, 4, 30]], 3)

    # Doubling is exact in bfloat16, and shows any weight that is copied from the old files.
    saving.save(jax.tree.map(lambda x: 2 * x, ours), files, tmp_path / "out")
    found = loaded(type(theirs), tmp_path / "out").state_dict()
    for name, weight in theirs.state_dict().items():
        has_offset = FAMILIES[family].norm_offset and name.endswith(("q_norm.weight", "k_norm.weight"))
        assert torch.equal(found[name], (2 * weight + bool(has_offset)).bfloat16().float()), name
    assert inventory(tmp_path / "out") == inventory(tmp_path / "model")


def test_smollm_agrees_with_transformers(capsys, monkeypatch):
    files, questions = Files(SMOLLM), ("What is the capital of France?", "Count to ten.")
    prompts = [generate.encode(files, question, chat=True) for question in questions]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    assert tokenizer.decode(prompts[1]).endswith("<|im_start|>user\nCount to ten.<|im_end|>\n<|im_start|>assistant\n")
    ours = load(SMOLLM)
    rows = assert_generates_as(loaded(transformers.AutoModelForCausalLM, SMOLLM), ours, prompts, 7, chunk=40)
    assert "Paris" in tokenizer.decode(rows[0])
    monkeypatch.setattr("examples.model.texts.LanguageModel", lambda *arguments: ours)
    generate.main([SMOLLM, "--chat", *questions, "--tokens", "7", "--chunk", "40", "--context", "64"])
    assert capsys.readouterr().out == "\n\n".join(tokenizer.decode(rows, skip_special_tokens=True)) + "\n"


@pytest.mark.parametrize(
    ("prefix", "embedding"),
    [("model.", "lm_head"), ("", "embed_tokens"), ("language_model.model.", "language_model.lm_head")],
)
def test_weights_may_have_any_of_their_usual_names(prefix, embedding, tmp_path):
    theirs = tiny_model("llama", tie_word_embeddings=True)
    theirs.config.save_pretrained(tmp_path)
    weights = {prefix + name: weight for name, weight in theirs.model.state_dict().items()}
    weights[f"{embedding}.weight"] = weights.pop(f"{prefix}embed_tokens.weight")
    save_file(weights, tmp_path / "model.safetensors")
    assert_generates_as(theirs, load(tmp_path), [[9, 4, 30]], 1)


def test_a_new_length_compiles_nothing_and_caches_are_updated_in_place(tmp_path, caplog):
    theirs = tiny_model("llama", tie_word_embeddings=True)
    theirs.save_pretrained(tmp_path)
    model = load(tmp_path)
    with jax.log_compiles():
        assert_generates_as(theirs, model, [[9, 4, 30]], 2)
        assert "Compiling" in caplog.text
        caplog.clear()
        for length in 1, 8, 29:
            list(decoding.steps(model, [[5] * length], length + 2, chunk=8, context=64))
        assert "Compiling" not in caplog.text

    caches = jax.eval_shape(lambda: model.init_cache(1, 2**15))
    leaves, structure = jax.tree.flatten(model)
    last = next(decoding.steps(model, [[5]], 1, chunk=8, context=64))
    lowered = decoding.decode.lower(structure, decoding.GREEDY, 3, leaves, last, caches)
    memory, size = lowered.compile().memory_analysis(), sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(caches))
    assert memory.alias_size_in_bytes == size
    assert memory.temp_size_in_bytes < size / 4


@pytest.mark.parametrize("count", [1, 4, 6])
def test_several_tokens_in_a_call_are_those_of_single_calls(tmp_path, count):
    tiny_model("llama").save_pretrained(tmp_path)
    options = {"chunk": 8, "context": 8, "sampling": decoding.Sampling(1.0)}
    steps = functools.partial(decoding.steps, load(tmp_path), [[9, 4, 30], [7]], count, **options)
    singly, together = ([step.tokens.tolist() for step in steps(at_once=at_once)] for at_once in (1, 3))
    assert len(together) == count
    assert together == singly


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (decoding.Sampling(0.5), [1, 16, 4, 9]),
        (decoding.Sampling(1.0, top_k=3), [0, 4, 2, 3]),
        (decoding.Sampling(1.0, top_p=0.6), [0, 4, 0, 3]),
        (decoding.Sampling(1.0, top_k=9, top_p=1e-3), [0, 1, 0, 0]),
    ],
)
def test_samples_have_the_right_frequencies(sampling, weights):
    logits = np.tile(np.log(np.float32([1, 4, 2, 3])), (20000, 1))
    counts = np.bincount(jax.jit(decoding.sample, static_argnums=2)(logits, jax.random.key(0), sampling), minlength=4)
    np.testing.assert_allclose(counts / 20000, np.divide(weights, sum(weights)), rtol=0.1)


@pytest.mark.parametrize(
    "last_call", [{"padding": "max_length", "max_length": 9}, {"truncation": True, "max_length": 2}]
)
def test_a_prompt_is_neither_padded_nor_cut(last_call, tmp_path):
    tiny_config("llama").save_pretrained(tmp_path)
    save_tokenizer(tmp_path, **last_call)
    assert json.loads((tmp_path / "tokenizer.json").read_text())[next(iter(last_call))]
    files = Files(str(tmp_path))
    assert generate.encode(files, "w5 w6 w7", chat=False) == [5, 6, 7]
    assert generate.encode(files, "w5 w6 w7", chat=True, system="w9") == [1, 9, 5, 6, 7, 2]
    assert np.array_equal(finetune.tokenize(files, ["w5 w6 w7", "w5"] * 200), [[5, 6, 7]] * 200)


def error_of(capsys, command, *arguments):
    with pytest.raises(SystemExit, match="1"):
        command.main(list(map(str, arguments)))
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("config.json", b'"head_dim": 16', b'"head_dim": 16.0', "config.json is not valid.*head_dim"),
        ("config.json", b'"num_hidden_layers": 2', b'"num_hidden_layers": "2"', "not valid.*num_hidden_layers"),
        ("config.json", b'"vocab_size": 50', b'"vocab_size": 40', r"embed_tokens.weight must have shape \[40, 24\]"),
        ("config.json", b'"silu"', b'"relu2"', "hidden_act must be one of"),
        ("config.json", b'"num_attention_heads": 4', b'"num_attention_heads": 0', "one of its sizes is 0"),
        ("tokenizer.json", b'"Whitespace"', b'"Blanks"', "tokenizer.json does not load"),
        ("config.json", b"16,", b"16,,", "config.json is not valid JSON: .* line"),
        ("tokenizer_config.json", b"{", b"{,", "tokenizer_config.json is not valid JSON"),
        ("generation_config.json", b'"eos_token_id": 2', b'"eos_token_id": "2"', "eos_token_id must be"),
        ("model.safetensors", b"{", b"?", "model.safetensors is damaged"),
        ("model.safetensors", b"layers.1.mlp.up_proj", b"layers.0.mlp.no_proj", "cannot place: .*no_proj"),
    ],
)
def test_a_fault_in_a_file_is_named(name, old, new, message, tmp_path, capsys):
    tiny_model("llama").save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes().replace(old, new, 1))
    assert re.search(message, error_of(capsys, generate, tmp_path, "w5"))


def test_a_model_that_cannot_be_found_is_explained(tmp_path, capsys, monkeypatch):
    import huggingface_hub

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    assert re.search("not in the cache.*HF_HUB_OFFLINE", error_of(capsys, generate, SMOLLM, "w5"))
    assert "is neither a folder nor a name on the hub" in error_of(capsys, generate, tmp_path / "absent", "w5")


def test_the_command_streams_until_the_end_of_text(tmp_path, capsys):
    theirs = tiny_model("qwen3", eos_token_id=None)
    *want, stop = theirs.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4)[0, 3:].tolist()
    assert stop not in want
    theirs.generation_config.eos_token_id = [stop]
    theirs.save_pretrained(tmp_path)
    assert "has no tokenizer.json" in error_of(capsys, generate, tmp_path, "w5")

    save_tokenizer(tmp_path)
    generate.main([str(tmp_path), "w5 w6 w7", "--tokens", "12", "--dtype", "float32", "--context", "4"])
    printed = capsys.readouterr()
    assert printed.out == "".join(f" w{token}" for token in want) + "\n"
    assert re.search(rf"{len(want)} tokens, at [\d.]+ tokens a second", printed.err)
    assert "has the token 50, but the model has only 50" in error_of(capsys, generate, tmp_path, "w50")


def test_fine_tuning_follows_transformers_and_saves_what_it_loads(tmp_path, capsys):
    """Qwen3.5 is published with a vision tower, which puts its text model's config and weights one level down."""
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 24}
    text = tiny_config("qwen3_5_moe_text", tie_word_embeddings=True, **_TWO_OF_FOUR).to_dict()
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=vision, tie_word_embeddings=True)
    before = saved(with_drawn_weights(transformers.Qwen3_5MoeForConditionalGeneration(config)), tmp_path / "model")
    # transformers gives every Qwen its own kind of tokenizer. In this one each letter is a token, and 0 ends a text.
    letters = ["<|endoftext|>", *string.ascii_letters[:49]]
    vocabulary = {letter: token for token, letter in enumerate(letters)}
    transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[], chat_template="a").save_pretrained(tmp_path / "model")
    texts = [[*range(3, 8), 0], [9, 4, 0], [20, 21, 22, 0]]
    (tmp_path / "text.txt").write_text("\n\n".join("".join(letters[token] for token in text[:-1]) for text in texts))

    def loss_of(theirs):
        logits = torch.tensor(np.concatenate([logits_of(theirs, text[:-1]) for text in texts]))
        return torch.nn.functional.cross_entropy(logits, torch.tensor([x for text in texts for x in text[1:]])).item()

    paths = [str(tmp_path / name) for name in ("model", "text.txt", "new/out")]
    finetune.main([*paths, "--length", "16", "--steps", "1", "--learning-rate", "1e-2", "--dtype", "float32"])
    assert float(re.findall(r"loss=([\d.]+)", capsys.readouterr().err)[-1]) == pytest.approx(loss_of(before), abs=1e-3)
    after = loaded(type(before), tmp_path / "new/out")
    assert loss_of(after) < 0.9 * loss_of(before)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "new/out").chat_template
    for name, weight in before.model.visual.state_dict().items():
        assert torch.equal(after.model.visual.state_dict()[name], weight)
    assert "exists already" in error_of(capsys, finetune, *paths)

    decays = jax.tree.leaves_with_path(finetune.takes_weight_decay(load(tmp_path / "model")))
    spared = {jax.tree_util.keystr(path[2:-1], simple=True, separator=".") for path, decays in decays if not decays}
    assert {"mixer.log_rate", "mixer.decay_bias", "mixer.key_conv.kernel", "input_layernorm.weight"} <= spared
    assert not {"mixer.query.kernel", "mlp.experts.down_proj"} & spared


@pytest.fixture
def llama(tmp_path):
    """The folder of a tiny model in float16."""
    tiny_model("llama").half().save_pretrained(tmp_path / "model")
    save_tokenizer(tmp_path / "model")
    return tmp_path / "model"


def add_weights(folder, weights):
    save_file(load_file(folder / "model.safetensors") | weights, folder / "model.safetensors", {"format": "pt"})


def test_an_interrupted_save_leaves_nothing(llama, tmp_path, monkeypatch):
    def interrupted(*arguments, weights=saving._weights):
        yield next(weights(*arguments))
        assert list(tmp_path.rglob(".*/*/model.safetensors"))
        raise KeyboardInterrupt

    monkeypatch.setattr(saving, "_weights", interrupted)
    with pytest.raises(KeyboardInterrupt):
        saving.save(load(llama), Files(str(llama)), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_saved_copy_keeps_all_that_the_model_does_not_hold(llama, tmp_path):
    unused = {"vision.limit": torch.tensor(3.0), "mtp.fc.weight": torch.ones(2, 3).to(torch.float8_e4m3fn)}
    add_weights(llama, unused | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    for name in "modeling_llama.py", "LICENSE", "tokenizer.model", "chat_template.json":
        (llama / name).write_text("{}")
    want = {path.name: path.read_bytes() for path in llama.iterdir()}
    for stale in "pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.safetensors":
        (llama / stale).write_text("{}")
    files, out = Files(str(llama)), tmp_path / ("o" * 250)
    out.mkdir(0o700)
    saving.check_model(model := LanguageModel(files, "float32"), files, out)
    saving.save(model, files, out)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == want
    assert out.stat().st_mode & 0o777 == 0o700


def test_a_model_is_kept_if_its_folder_fills_during_training(llama, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/.DS_Store").touch()
    with pytest.raises(OSError, match="out could not be replaced") as error:
        saving.save(load(llama), Files(str(llama)), tmp_path / "out")
    (kept,) = tmp_path.glob("finetuned.*")
    assert str(kept) in str(error.value)
    assert inventory(kept) == inventory(llama)


def test_what_cannot_be_saved_is_refused(llama, tmp_path, monkeypatch):
    files, out = Files(str(llama)), tmp_path / "out"
    model = LanguageModel(files, "float32")
    with pytest.raises(FloatingPointError, match="weight is not finite in float16"):
        saving.save(jax.tree.map(lambda x: 1e6 * x, model), files, out)
    monkeypatch.setattr(saving.shutil, "disk_usage", lambda path: types.SimpleNamespace(free=10))
    with pytest.raises(OSError, match=r"has only 0\.00 GB free"):
        saving.check_model(model, files, out)
    out.mkdir()
    monkeypatch.chdir(out)
    with pytest.raises(FileExistsError, match="is the working directory"):
        saving.check_destination(out)


def test_biases_that_the_config_denies_are_refused(llama):
    add_weights(llama, {"model.layers.0.mlp.down_proj.bias": torch.ones(24)})
    with pytest.raises(ValueError, match=r"cannot place: .*down_proj\.bias"):
        load(llama)


def test_a_multimodal_config_picks_the_tokenizer_and_ties_the_embeddings(llama):
    text = json.loads((llama / "config.json").read_text())
    weights = load_file(llama / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, llama / "model.safetensors")
    (llama / "config.json").write_text(json.dumps({"model_type": "mistral3", "text_config": text}))
    assert load(llama).lm_head is None

    # Qwen3.5's files name Qwen2's tokenizer, which cuts words at their combining marks. transformers overrides that.
    transformers.Qwen2Tokenizer(vocab={"<|endoftext|>": 0}, merges=[]).save_pretrained(llama)
    transformers.Qwen3_5Config().save_pretrained(llama)
    assert type(Files(str(llama)).tokenizer) is transformers.Qwen3_5Tokenizer


def test_a_chat_template_is_found_and_its_refusal_is_told(llama, capsys):
    (llama / "chat_template.jinja").unlink()
    (llama / "chat_template.json").write_text(json.dumps({"chat_template": "{{ raise_exception('No system role') }}"}))
    assert "chat template failed: No system role" in error_of(capsys, generate, llama, "w5", "--chat")
    assert "A prompt is not valid Unicode" in error_of(capsys, generate, llama, "w5 \udcff")


def test_a_bad_byte_does_not_end_the_stream():
    vocabulary = {"a": 0, "b": 1, "<0x0A>": 2, "<0xE2>": 3}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = tokenizers.decoders.ByteFallback()
    files = types.SimpleNamespace(tokenizer=types.SimpleNamespace(backend_tokenizer=tokenizer))
    assert "".join(map(generate.Detokenizer(files, [0]).text_of, [2, 3, 1, 0])) == "\n\ufffdba"


@pytest.mark.parametrize("family", ["phi3", "llama"])
def test_each_text_changes_its_rope_at_its_own_length(family, tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [9.0] * 8, "original_max_position_embeddings": 6}
    options = {"original_max_position_embeddings": 6, "hidden_size": 64} if family == "phi3" else {}
    theirs = tiny_model(family, rope_parameters={"rope_type": "longrope", "factor": 2.0, **factors}, **options)
    theirs.save_pretrained(tmp_path)
    texts = Texts([[9], [9, 4, 30, 5], [*range(3, 11)]], 5, stop_tokens=set())
    steps = list(texts.continued(Files(str(tmp_path)), "float32", seed=0, chunk=8, context=16))
    assert sum(map(len, steps)) == 15
    for text in texts.tokens:
        assert text[-5:] == [logits_of(theirs, text[:end])[-1].argmax() for end in range(len(text) - 5, len(text))]


def test_a_windowed_layer_keeps_only_its_window(tmp_path):
    theirs = tiny_model("mistral", sliding_window=5)
    theirs.save_pretrained(tmp_path)
    model = load(tmp_path)
    assert model.init_cache(1, 4096)[0].keys.shape[1] == 8
    assert_generates_as(theirs, model, [[*range(3, 30)], [9]], 3, chunk=16)


def test_packing_predicts_every_token_once_within_its_document():
    texts = [list(range(start, start + length)) for start, length in [(10, 2), (20, 9), (40, 4)]]
    data = documents.batches(texts, 2, 4, seed=0)
    for _ in range(2):
        one_pass = [next(data) for _ in range(documents.count_batches(texts, 2, 4))]
        tokens, ids, targets = np.concatenate(one_pass, 1).reshape(3, -1)
        assert sorted(targets[ids > 0]) == [token for text in texts for token in text[1:]]
        assert (targets == np.where(ids > 0, tokens + 1, documents.NO_TARGET)).all()
        assert len(set(zip(ids[ids > 0], tokens[ids > 0] // 10, strict=True))) == len(set(ids[ids > 0])) == 3


@pytest.mark.parametrize(
    ("name", "content", "want"),
    [
        ("a.txt", "\ufeffone\r\ntwo\r\n \r\n\r\nthré\r\n".encode(), ["one\ntwo", "thré"]),
        ("a.jsonl", '{"text": "a\\n\\nb\u2028"}\n\n{"text": "c", "id": 1}'.encode(), ["a\n\nb\u2028", "c"]),
        ("a.jsonl", b'{"text": "a"}\n{"content": "b"}', 'line 2, must be an object whose "text"'),
        ("a.jsonl", b'{"text": "a"}\n{', "line 2, is not valid JSON"),
        ("a.jsonl", b'{"text": "a\\ud83d"}', "line 1, is not valid Unicode, as its character 2"),
        ("a.txt", "thré".encode("cp1252"), "is not UTF-8"),
        ("a.txt", "one".encode("utf-16-le"), "is not UTF-8"),
        ("a.txt", b" \n", "has no text"),
        ("a.csv", b"text\na", "must be plain text"),
    ],
)
def test_documents_are_read_or_refused_with_the_cause(name, content, want, tmp_path):
    (tmp_path / name).write_bytes(content)
    if isinstance(want, list):
        assert documents.read_documents(tmp_path / name) == want
    else:
        with pytest.raises(ValueError, match=want):
            documents.read_documents(tmp_path / name)
