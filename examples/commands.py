"""What the commands `examples.generate` and `examples.finetune` share."""

import argparse
import contextlib
import math
from collections.abc import Iterator

import jax
import platformdirs

from examples.model.files import Files
from examples.model.language_model import check_config


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def non_negative(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be finite and at least 0, got {text}")
    return float(text)


def seed(text: str) -> int:
    if not 0 <= int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"must be from 0 to {2**31 - 1}, got {text}")
    return int(text)


def parser_with_model(command: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m examples.{command}", description=description)
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    default = "bfloat16" if jax.default_backend() == "gpu" else "float32"
    help_text = "to compute in: bfloat16 on a GPU by default, else float32"
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default=default, help=help_text)
    parser.add_argument("--seed", type=seed, default=0)
    return parser


def keep_compiled_programs() -> None:
    """Turns on JAX's persistent cache, in the user's cache folder unless JAX_COMPILATION_CACHE_DIR names another."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("pallas_attn"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)


def open_files(model: str) -> Files:
    """Reads the small files first, so that a fault in them shows before the weights are downloaded."""
    files = Files(model)
    check_config(files)
    _ = files.tokenizer, files.stop_tokens
    return files


@contextlib.contextmanager
def errors_as_messages(parser: argparse.ArgumentParser) -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError, ValueError, FloatingPointError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, f"\n{parser.prog}: interrupted\n")
