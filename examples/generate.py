"""Continues prompts with a model from Hugging Face, or answers them in the model's chat template."""

import sys
import time
from collections.abc import Iterator

import jax
from jinja2 import TemplateError
from tokenizers.decoders import DecodeStream

from examples import commands
from examples.documents import check_unicode
from examples.model import decoding
from examples.model.files import Files
from examples.model.texts import Texts


def encode(files: Files, prompt: str, chat: bool, system: str | None = None) -> list[int]:
    check_unicode(prompt, "A prompt")
    check_unicode(system or "", "--system")
    if not chat:
        return files.tokenizer.encode(prompt)
    if not files.tokenizer.chat_template:
        raise ValueError(f"{files.model} has no chat template; leave out --chat")
    messages = [{"role": "system", "content": system}] * (system is not None) + [{"role": "user", "content": prompt}]
    try:
        return files.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    except TemplateError as error:
        raise ValueError(f"{files.model}'s chat template failed: {error}") from error


class Detokenizer:
    """Turns the tokens after a prompt into text. A token that ends inside a character gives its text with the next."""

    def __init__(self, files: Files, prompt: list[int]) -> None:
        self.tokenizer, self.prompt = files.tokenizer.backend_tokenizer, prompt
        self.stream = DecodeStream(prompt, skip_special_tokens=True)

    def text_of(self, token: int) -> str:
        try:
            return self.stream.step(self.tokenizer, token) or ""
        except Exception:  # tokenizers raises this class if a bad byte spoils bytes that it has given as text already.
            self.stream = DecodeStream(self.prompt, skip_special_tokens=True)
            return "\N{REPLACEMENT CHARACTER}" + (self.stream.step(self.tokenizer, token) or "")


def stream(files: Files, prompts: list[list[int]], steps: Iterator[dict[int, int]], at_once: int) -> None:
    """Prints the first prompt's text as it comes, the others' when all have ended, and then the speed."""
    detokenizers = [Detokenizer(files, prompt) for prompt in prompts]
    texts = [""] * len(prompts)
    arrivals, counts = [], []
    for tokens in steps:
        for row, token in tokens.items():
            piece = detokenizers[row].text_of(token)
            texts[row] += piece
            if row == 0:
                print(piece, end="", flush=True)
        arrivals.append(time.perf_counter())
        counts.append(len(tokens))
    print("", *(f"\n{text}" for text in texts[1:]), sep="\n")
    # The clock starts once every program is compiled, and after the last token of the first call of `decode`.
    timed = counts[at_once + 1 :]
    rate = sum(timed) / (arrivals[-1] - arrivals[at_once]) if len(timed) >= at_once else None
    speed = "" if rate is None else f", at {rate:.1f} tokens a second"
    print(f"{sum(counts)} tokens{speed}", file=sys.stderr)


def main(arguments: list[str] | None = None) -> None:
    parser = commands.parser_with_model("generate", __doc__)
    parser.add_argument("prompts", nargs="+", metavar="prompt")
    parser.add_argument("--chat", action="store_true", help="each prompt is a user's message, in the chat template")
    parser.add_argument("--system", help="a system message for --chat")
    parser.add_argument("--tokens", type=commands.positive, default=64, help="the most to generate: 64 by default")
    parser.add_argument("--temperature", type=commands.non_negative, default=0.0, help="0, the default, is greedy")
    parser.add_argument("--top-k", type=commands.positive, help="samples from this many likeliest tokens")
    parser.add_argument("--top-p", type=float, default=1.0, help="samples from the likeliest tokens of this mass")
    chunk = decoding.GPU_CHUNK if jax.default_backend() == "gpu" else decoding.CPU_CHUNK
    parser.add_argument("--chunk", type=commands.positive, default=chunk, help=f"tokens in a call of prefill: {chunk}")
    help_text = f"the caches' capacity, which is doubled until the texts fit: {decoding.CONTEXT}"
    parser.add_argument("--context", type=commands.positive, default=decoding.CONTEXT, help=help_text)
    options = parser.parse_intermixed_args(arguments)
    sampling = decoding.Sampling(options.temperature, options.top_k, options.top_p)
    if not 0 < sampling.top_p <= 1:
        parser.error(f"--top-p must be above 0 and at most 1, got {sampling.top_p}")
    if sampling.temperature == 0 and sampling != decoding.GREEDY:
        parser.error("--top-k and --top-p need a --temperature above 0")
    if options.system is not None and not options.chat:
        parser.error("--system needs --chat")

    commands.keep_compiled_programs()
    with commands.errors_as_messages(parser):
        files = commands.open_files(options.model)
        if files.tokenizer.chat_template and not options.chat:
            print(f"{options.model} has a chat template: pass --chat to ask it a question.", file=sys.stderr)
        prompts = [encode(files, prompt, options.chat, options.system) for prompt in options.prompts]
        at_once = decoding.GPU_AT_ONCE if jax.default_backend() == "gpu" else 1
        sizes = {"chunk": options.chunk, "at_once": at_once, "context": options.context}
        stop_tokens = files.stop_tokens | ({files.tokenizer.eos_token_id} if options.chat else set())
        texts = Texts(prompts, options.tokens, stop_tokens)
        steps = texts.continued(files, options.dtype, **sizes, sampling=sampling, seed=options.seed)
        stream(files, prompts, steps, at_once)


if __name__ == "__main__":
    # transformers would import torch wherever that is installed, which takes longer than loading the weights.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    main()
