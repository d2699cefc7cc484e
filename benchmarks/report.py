"""Turns the benchmark's results into a table and a chart."""

import pathlib
from typing import Any

TITLES = {"forward": "forward", "training": "forward + backward"}


def _contenders(results: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(name for case in results["cases"].values() for name in case["contenders"]))


def table(results: dict[str, Any]) -> str:
    """Microseconds, forward / forward + backward, in Markdown."""

    def cell(figures: dict[str, Any] | None) -> str:
        if figures is None or "failed" in figures:
            return "" if figures is None else "failed"
        return " / ".join(f"{figures[which]['time']:.0f}" for which in TITLES if which in figures)

    names = _contenders(results)
    rows = [["case", "shape", *names], ["---"] * (2 + len(names))]
    for label, case in results["cases"].items():
        rows.append([label, case["shape"], *(cell(case["contenders"].get(name)) for name in names)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def chart(results: dict[str, Any], path: pathlib.Path) -> None:
    """Each contender's speed, as a share of the fastest one's on that case."""
    from matplotlib.figure import Figure

    names, cases = _contenders(results), results["cases"]
    figure = Figure(figsize=(max(8, 1.3 * len(cases)), 6), layout="constrained")
    for axes, (which, title) in zip(figure.subplots(2), TITLES.items(), strict=True):
        for place, case in enumerate(cases.values()):
            times = {name: figures[which]["time"] for name, figures in case["contenders"].items() if which in figures}
            for slot, (name, time) in enumerate(times.items()):
                x, colour = place + 0.17 * (slot - (len(times) - 1) / 2), f"C{names.index(name)}"
                bar = axes.bar(x, min(times.values()) / time, 0.16, color=colour, label=name)
                axes.bar_label(bar, [f"{time:.0f}"], fontsize=7, rotation=90, padding=2)
        axes.set_xticks(range(len(cases)), list(cases))
        axes.set(title=title, ylabel="speed relative to the fastest", ylim=(0, 1.2))
    handles = dict(zip(*figure.axes[0].get_legend_handles_labels()[::-1], strict=True))
    figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=len(handles))
    figure.suptitle(f"{results['card']}: higher is faster; labels are microseconds")
    figure.savefig(path, dpi=110)
