"""The benchmark's processes, checks and reports, at a size that needs no GPU."""

import subprocess
import sys

import jax
import pytest

pytest.importorskip("tqdm", reason="needs the bench extra")
pytest.importorskip("matplotlib", reason="needs the bench extra")

from benchmarks import contenders, manual, report, workers
from benchmarks.cases.delta import Delta, DeltaStep
from benchmarks.cases.latent import LatentStep
from benchmarks.cases.layers import AttentionLayersStep, Convolution, DeltaLayer, DeltaLayersStep, LayersStep
from benchmarks.cases.linear import Linear
from benchmarks.cases.softmax import BlockCausal, PagedSoftmaxStep, Softmax, SoftmaxStep, UnevenDocuments
from benchmarks.peers import PEERS
from benchmarks.record import Record

pytestmark = pytest.mark.newest_jax
CASE = Linear(2, 20, 2, 4, 16, 16, packed=True)


def test_a_worker_compiles_checks_and_reports(tmp_path):
    ((job, figures),) = workers.run(workers.jobs("small", CASE, ["xla", "flashqla"]))
    record = Record(tmp_path / "results" / "record.json", "a card")
    record.add(job.label, job.case, figures)
    cases = record.results["cases"]
    figures = cases["small"]["contenders"]["xla"]
    if jax.default_backend() == "gpu":
        assert 0 < figures["forward"]["time"] < figures["training"]["time"]
    else:  # the result has passed its check by the time that the clock finds nothing to read
        assert "saw no GPU activity" in figures["failed"]

    cases["small"]["contenders"]["peer"] = {"forward": {"time": 12.3}, "training": {"time": 45.6}}
    results = {"card": "a card", "cases": cases}
    assert report.table(results).endswith("| 12 / 46 | 0 / 0 |")
    report.save_charts(results | {"cases": cases | {"T70": cases["small"]}}, tmp_path / "chart")
    assert {path.name for path in tmp_path.iterdir()} == {"chart.png", "chart-lengths.png", "results"}


def test_a_case_that_cannot_be_set_up_blames_no_contender(capfd):
    ((_, figures),) = workers.run(workers.jobs("odd", Linear(2, 20, 2, 4, 16, 16, "no such dtype"), ["xla"]))
    assert figures == {}
    assert "odd could not be set up" in capfd.readouterr().err


def test_runs_merge_and_only_current_figures_are_skipped(tmp_path, monkeypatch):
    path, timed = tmp_path / "record.json", {"forward": {"time": 1.0}}
    Record(path, "a card").add("small", CASE, {"xla": timed, "triton": {"failed": "wrong"}})
    Record(path, "a card").add("small", CASE, {"triton@80": timed})
    record = Record(path, "a card")
    current = [name for name in ("xla", "triton", "triton@80", "mosaic") if record.is_current("small", CASE, name)]
    assert current == ["xla", "triton@80"]
    assert not record.is_current("small", Linear(3, 20, 2, 4, 16, 16), "xla")
    monkeypatch.setattr("benchmarks.record.source_of", lambda name: "other code")
    assert not record.is_current("small", CASE, "xla")
    with pytest.raises(ValueError, match="was timed on a card, and this GPU is other"):
        Record(path, "other")


def test_a_wrong_result_is_not_timed():
    wrong = contenders.InJax(contenders.Problem(CASE), lambda inputs, **layout: CASE.call(inputs, scale=0.3, **layout))
    with pytest.raises(AssertionError, match="The forward pass is wrong"):
        contenders.measure(wrong)


@pytest.mark.parametrize(
    "case",
    [
        Delta(2, 20, 2, 4, 16, 16, packed=True),
        Softmax(2, 70, 2, 4, 16, 16, packed=True),
        UnevenDocuments(2, 70, 2, 4, 16, 16),
        BlockCausal(2, 64, 2, 4, 16, 16, block=16),
        SoftmaxStep(2, 70, 2, 4, 16, 16, queries=3),
        PagedSoftmaxStep(2, 64, 2, 4, 16, 16, page_size=16),
        LatentStep(2, 64, 1, 4, 24, 16, page_size=16),
        DeltaStep(2, 1, 2, 4, 16, 16),
        Convolution(2, 70, 2, 2, 16, 16),
        pytest.param(DeltaLayer(2, 70, 8, 16, 16, 16, "float16", features=32), marks=pytest.mark.flax),
        pytest.param(DeltaLayersStep(2, 1, 2, 4, 16, 16, "float16", features=32, layers=2), marks=pytest.mark.flax),
        pytest.param(AttentionLayersStep(2, 9, 2, 4, 16, 16, "float16", features=32, layers=2), marks=pytest.mark.flax),
    ],
    ids=lambda case: type(case).__name__,
)
def test_each_kind_of_case_passes_its_check_and_runs_again(case):
    if isinstance(case, DeltaLayer | LayersStep):
        pytest.importorskip("flax", reason="needs the flax extra")
    contender = contenders.prepare(problem := contenders.Problem(case), "xla")
    assert all(0 < problem.check(which, contender.results(which)) < 1e-2 for which in problem.passes)
    assert jax.tree.leaves(contender.run("forward", 2))


def test_the_manual_shows_the_recorded_results():
    for page in manual.PAGES:
        text = page.read_text(encoding="utf-8")
        assert "<!-- end -->" in text
        assert manual.rewritten(text, *manual.recorded()) == text, "run python -m benchmarks.manual"


def test_a_speed_up_is_over_the_fastest_peer_of_each_pass():
    def times(forward, training):
        return {"forward": {"time": forward, "kernels": {}}, "training": {"time": training, "kernels": {}}}

    timed = {"default": times(10, 40), "triton": times(1, 1), "fla": times(20, 30), "flashqla": times(15, 80)}
    case = {"contenders": timed | {"cudnn_frontend": {"failed": "wrong"}}}
    assert manual.speed_ups(case) == {"forward": (1.5, "FlashQLA"), "training": (0.75, "FLA")}
    assert set(manual.PEER_NAMES) == set(PEERS)
    panels = manual.headline_chart({"card": "a card", "cases": {"G2": case}}).axes
    assert [bar.get_width() for panel in panels for bar in panel.patches] == [1.5, 0.75]


def test_a_stand_in_reaches_the_processes_that_a_module_spawns(tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text(
        "import concurrent.futures, multiprocessing\n"
        "code = \"__import__('pallas_attn').core.device.current_device().capability\"\n"
        "pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context('spawn'))\n"
        "print(pool.submit(eval, code).result())\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = [sys.executable, "-m", "benchmarks.stand_in", "89", "-m", "program"]
    run = subprocess.run(command, cwd=manual.ROOT, capture_output=True, text=True)
    assert run.stdout == "89\n", run.stderr
