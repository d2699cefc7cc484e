"""How the benchmark's processes share one GPU: any number may compile, but a timed call has the GPU to itself."""

import contextlib
import fcntl
import os
import pathlib
import tempfile
from collections.abc import Iterator


@contextlib.contextmanager
def _locked(name: str, mode: int) -> Iterator[None]:
    with (pathlib.Path(tempfile.gettempdir()) / f"pallas-attn-{os.getuid()}-{name}.lock").open("w") as file:
        fcntl.flock(file, mode)
        yield


@contextlib.contextmanager
def alone_on_the_gpu() -> Iterator[None]:
    with _locked("queue", fcntl.LOCK_SH), _locked("gpu", fcntl.LOCK_EX):
        yield


@contextlib.contextmanager
def sharing_the_gpu() -> Iterator[None]:
    """For a compiler that runs kernels, as an autotuner does.

    It waits until no process is queued to be timed. Such compilers thus gather and run together, where one at a time
    would each hold up the queue.
    """
    with contextlib.ExitStack() as stack:
        with _locked("queue", fcntl.LOCK_EX):
            stack.enter_context(_locked("gpu", fcntl.LOCK_SH))
        yield
