"""Every kernel under NVIDIA's compute-sanitizer, at ragged shapes and with traced values that lie out of range."""

import pathlib
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

import pallas_attn as pa
from pallas_attn.core.device import current_device
from pallas_attn.testing import properties, tables
from pallas_attn.testing.problems import Problem
from tests.delta.problems import problem as delta_problem
from tests.delta.problems import with_channel_gates
from tests.latent import problems as latents
from tests.linear.problems import NORMALISED, with_shared_keys
from tests.linear.problems import problem as linear_problem
from tests.softmax.problems import in_pages
from tests.softmax.problems import problem as softmax_problem
from tests.support.running import Draw, ids_from

SIZES = {"batch": 2, "key_heads": 1, "heads": 3, "key_dim": 40, "value_dim": 72}
IDS = {"segment_ids": ids_from([(1, 70), (0, 3), (2, 9), (3, 40), (4, 9)], [(0, 5), (1, 126)])}  # up to 4 documents


def delta():
    options = {"qk_l2norm": True, "return_state": True}
    yield Problem(pa.gated_delta_rule, delta_problem(131, **SIZES, states=(2,)), IDS, options | {"max_segments": 2})
    yield Problem(pa.gated_delta_rule, delta_problem(5131, states=()), {}, options)  # split across SMs
    many = {"batch": current_device().cores, "key_dim": 40, "value_dim": 72}
    yield Problem(pa.gated_delta_rule, delta_problem(2051, **many), {}, {})  # the scan solves its own chunks


def linear():
    arrays = linear_problem(131, **SIZES, gated=True, states=(2,), sums=True)
    yield Problem(pa.linear_attention, arrays, IDS, NORMALISED | {"return_state": True, "max_segments": 2})
    yield Problem(pa.linear_attention, linear_problem(1601), {}, {})  # split across SMs
    for time, layout in (131, IDS), (192, {}):  # Mamba-2's heads
        grouped = linear_problem(time, **SIZES | {"key_heads": 3, "value_dim": 40}, gated=True)
        yield Problem(pa.linear_attention, with_shared_keys(grouped, 1), layout, {})


def channels():
    options = {"return_state": True, "max_segments": 2}
    arrays = with_channel_gates(delta_problem(131, **SIZES, states=(2,)))
    yield Problem(pa.gated_delta_rule, arrays, IDS, options | {"qk_l2norm": True})
    yield Problem(pa.linear_attention, with_channel_gates(linear_problem(131, **SIZES)), {}, {})


def softmax():
    lengths, biased = {"kv_lengths": np.int32([10**6, -5])}, {"bias": Draw().normal(1, 3, 70, 131)}
    yield Problem(pa.flash_attention, softmax_problem(131, **SIZES), IDS | lengths, {"causal": True})
    yield Problem(pa.flash_attention, softmax_problem(1, 1001, **SIZES), lengths, {})
    yield Problem(pa.flash_attention, softmax_problem(70, 131, **SIZES) | biased, {}, {})
    arrays = in_pages(softmax_problem(2, 288, **SIZES), np.int32([283, 70]), page_size=48)
    pages = {name: arrays.pop(name) for name in ("page_table", "kv_lengths")}
    yield Problem(pa.flash_attention, arrays, pages, {"causal": True})


def latent():
    options = {"value_dim": 264, "scale": 0.1}
    paged = latents.in_pages(latents.problem((9, [0, 1, 1, 8]), [283, 5, 70], keys=288, heads=20, dim=328), 48)
    plain = latents.problem(2, [131, 7], keys=131, heads=35, dim=328) | {"kv_lengths": np.int32([131, 10**6])}
    table = np.where(paged["page_table"] < 0, 10**9, paged["page_table"])
    for arrays in plain, paged | {"page_table": table}, paged | {"cu_seqlens": np.int32([0, 10**9, -5, 8])}:
        floats = {name: arrays.pop(name) for name in ("q", "latents")}
        yield Problem(pa.latent_attention, floats, arrays, options)


def others():
    draw, tokens = Draw(), delta_problem(131, **SIZES | {"heads": 1})
    arrays = delta_problem(3, **SIZES | {"batch": 4}) | {"state": draw.normal(3, 3, 40, 72)}
    slots = np.int32([2, 3, -1, 10**9])
    yield Problem(pa.gated_delta_rule_step, arrays, {"slots": slots}, {})
    yield Problem(pa.gated_delta_rule_step, arrays, {"slots": slots, "commit": np.int32([1, 10**9, -1, 0])}, {})
    arrays = {"k": tokens["k"], "w": tokens["q"], "u": tokens["v"], "g": tokens["g"]}
    yield Problem(pa.gated_delta_states, arrays, {}, {"chunk_size": 50})
    yield Problem(pa.causal_conv1d, {"x": draw.normal(2, 131, 37), "weight": draw.normal(3, 37)}, IDS, {})


def run_kernels(group, implementation):
    for problem in globals()[group]():
        problem = problem._replace(layout=jax.device_put(problem.layout))
        for named in tables.implementations_for(problem):
            if implementation in named.options["implementation"]:
                arguments = properties.arguments_of(named, np.random.default_rng(0))
                jax.block_until_ready(properties.with_gradients(named)(*arguments))
                print("ran", named, flush=True)


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize(
    ("group", "implementation"),
    [
        ("others", "triton"),
        *(
            (group, name)
            for group in ("delta", "linear", "channels", "softmax", "latent")
            for name in ("triton", "mosaic")
        ),
    ],
)
def test_the_sanitizer_finds_nothing(tool, group, implementation):
    ours = [f"--kernel-name=kns={prefix}_" for prefix in ("delta", "linear", "channels", "softmax", "latent", "conv")]
    sanitizer = [
        "compute-sanitizer",
        f"--tool={tool}",
        "--error-exitcode=1",
        "--report-api-errors=no",
        "--target-processes=application-only",
        "--print-limit=5",
        *ours,
    ]
    program = [sys.executable, "-c", f"import {__name__} as t; t.run_kernels({group!r}, {implementation!r})"]
    run = subprocess.run(
        [*sanitizer, *program], cwd=pathlib.Path(__file__).parent.parent, capture_output=True, text=True
    )
    if "Device not supported" in run.stdout or (run.returncode == 0 and "ran" not in run.stdout):
        pytest.skip("the sanitizer or the implementation cannot run on this GPU")
    assert run.returncode == 0, run.stdout[:3000] + run.stderr[-2000:]
