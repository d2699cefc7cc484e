"""Turns the benchmark's results into a table and charts."""

import pathlib
import textwrap
from typing import Any

TITLES = {"forward": "forward", "training": "forward + backward"}
LENGTHS = "T"  # the initial of the cases that differ only in their length, which follows it


def _contenders(results: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(name for case in results["cases"].values() for name in case["contenders"]))


def table(results: dict[str, Any]) -> str:
    """Microseconds, forward / forward + backward, in Markdown."""

    def cell(figures: dict[str, Any] | None) -> str:
        if figures is None or "failed" in figures:
            return "" if figures is None else "failed"
        return " / ".join(f"{figures[which]['time']:.0f}" for which in TITLES if which in figures)

    names = _contenders(results)
    rows = [["case", "shape", *names, "floor"], ["---"] * (3 + len(names))]
    for label, case in results["cases"].items():
        floor = " / ".join(f"{time:.0f}" for time in case["floor"].values())
        rows.append([label, case["shape"], *(cell(case["contenders"].get(name)) for name in names), floor])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def only(results: dict[str, Any], initials: str) -> dict[str, Any]:
    """The cases whose labels start with one of these letters."""
    return results | {"cases": {label: case for label, case in results["cases"].items() if label[0] in initials}}


def chart(results: dict[str, Any]) -> Any:
    """A Matplotlib figure of each contender's speed, as a share of the fastest one's on that case."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    names = _contenders(results)
    contested = {label: case for label, case in results["cases"].items() if len(case["contenders"]) > 1}
    cases = contested or results["cases"]  # a lone bar always has a share of 1
    most = max(len(case["contenders"]) for case in cases.values())
    figure = Figure(figsize=(12, 1.5 + len(cases) * (0.2 + 0.1 * most)), layout="constrained")
    for axes, (which, title) in zip(figure.subplots(1, 2, sharey=True), TITLES.items(), strict=True):
        for place, case in enumerate(cases.values()):
            times = {name: figures[which]["time"] for name, figures in case["contenders"].items() if which in figures}
            for slot, (name, time) in enumerate(times.items()):
                y, colour = place + 0.85 / most * (slot - (len(times) - 1) / 2), colormaps["tab20"](names.index(name))
                bar = axes.barh(y, min(times.values()) / time, 0.85 / most, color=colour, label=name)
                axes.bar_label(bar, [f"{time:.0f}"], fontsize=7, padding=2)
        axes.set_yticks(
            range(len(cases)), [textwrap.fill(f"{label}: {case['shape']}", 45) for label, case in cases.items()]
        )
        axes.set(title=title, xlabel="speed relative to the fastest", ylim=(len(cases) - 0.4, -0.6), xlim=(0, 1.15))
    handles = dict(zip(*figure.axes[0].get_legend_handles_labels()[::-1], strict=True))
    figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=min(len(handles), 7))
    figure.suptitle(f"{results['card']}: longer is faster; labels are microseconds")
    return figure


def length_chart(results: dict[str, Any]) -> Any:
    """A Matplotlib figure of the time against the length, on logarithmic axes."""
    from matplotlib.figure import Figure

    cases = dict(sorted((int(label[1:]), case) for label, case in only(results, LENGTHS)["cases"].items()))
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "tokens", "ylabel": "microseconds", "title": results["card"]})
    for which, title in TITLES.items():
        for name in _contenders({"cases": cases}):
            figures = {length: case["contenders"].get(name, {}) for length, case in cases.items()}
            times = {length: found[which]["time"] for length, found in figures.items() if which in found}
            axes.loglog(list(times), list(times.values()), "o-", label=f"{name}, {title}")
    axes.set_xticks(list(cases), list(map(str, cases)))
    axes.set_xticks([], minor=True)
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    return figure


def save_charts(results: dict[str, Any], stem: pathlib.Path) -> None:
    others = "".join({label[0] for label in results["cases"]} - {LENGTHS})
    for draw, initials, suffix in (chart, others, ""), (length_chart, LENGTHS, "-lengths"):
        if (chosen := only(results, initials))["cases"]:
            draw(chosen).savefig(f"{stem}{suffix}.png", dpi=110)
