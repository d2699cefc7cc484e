"""The benchmark's processes, checks and reports, at a size that needs no GPU."""

import jax
import pytest

pytest.importorskip("tqdm", reason="needs the bench extra")
pytest.importorskip("matplotlib", reason="needs the bench extra")

from benchmarks import contenders, report, workers
from benchmarks.cases import Delta

CASE = Delta(2, 70, 2, 4, 16, 16, packed=True)


def test_a_worker_compiles_checks_and_reports(tmp_path):
    cases = workers.run({"small": CASE}, ["xla"])
    figures = cases["small"]["contenders"]["xla"]
    if jax.default_backend() == "gpu":
        assert 0 < figures["forward"]["time"] < figures["training"]["time"]
    else:  # the result has passed its check by the time that the clock finds nothing to read
        assert "saw no GPU activity" in figures["failed"]

    cases["small"]["contenders"]["peer"] = {"forward": {"time": 12.3}, "training": {"time": 45.6}}
    results = {"card": "a card", "cases": cases}
    assert report.table(results).endswith("| 12 / 46 |")
    report.chart(results, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").stat().st_size


def test_a_wrong_result_is_not_timed():
    wrong = contenders.InJax(contenders.Problem(CASE), lambda inputs, **layout: CASE.call(inputs, scale=0.3, **layout))
    with pytest.raises(AssertionError, match="The forward pass is wrong"):
        contenders.measure(wrong)
