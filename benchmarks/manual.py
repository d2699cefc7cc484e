"""Rewrites the manual's charts and tables from the recorded results.

A page marks each part that is written here with `<!-- name -->` above it and `<!-- end -->` below.
"""

import argparse
import collections
import json
import pathlib
import re
from typing import TYPE_CHECKING, Any, NamedTuple

from benchmarks import report, stand_in, timing
from benchmarks.report import TITLES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ROOT = pathlib.Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks/results"
PAGES = ROOT / "README.md", ROOT / "docs/benchmarks.md"

# JSON: a whole run, one of its cases, and one contender's figures on that case.
Results = dict[str, Any]
Case = dict[str, Any]
Figures = dict[str, Any]

# The README's chart. The shapes are those of one layer of the model named.
HEADLINES = {
    "G2": "Qwen3-Next: gated delta rule, 4 × 4k tokens",
    "G4": "Qwen3.5-397B, 1/8 of its heads: gated delta rule, 32k",
    "G8": "OLMo-Hybrid's head dims: gated delta rule, 4 × 4k",
    "K2": "Kimi Linear: Kimi Delta Attention, 4 × 4k",
    "L7": "GLA, heads of 128, 4 × 4k",
    "L2": "Linear attention, heads of 128, 4 × 4k",
    "S4": "Qwen3-Next: softmax, 2 × 8k",
    "S8": "Kimi Linear's head dims: softmax, 4 × 4k",
    "S1": "Llama 3 8B: softmax, 2 × 8k",
    "S7": "Llama 3 8B: softmax, packed documents",
    "S12": "Llama 3 8B: softmax under a mask of blocks",
    "S13": "Gemma 2: softmax with a soft cap, 2 × 8k",
    "S6": "Softmax in float32, 2 × 4k",
    "D7": "Kimi Linear: latent decoding from 32 × 8k",
    "D5": "Llama 3 8B: decoding from uneven caches",
    "D2": "Qwen3-Next: decoding from 128k keys",
    "D1": "Llama 3 8B: decoding from 8 × 32k keys",
}
PEER_NAMES = {
    "fla": "FLA",
    "flashqla": "FlashQLA",
    "cudnn_frontend": "cuDNN FE",
    "cudnn": "cuDNN",
    "mha": "Pallas mha",
    "torch": "torch SDPA",
    "fa2": "FlashAttention-2",
    "fa3": "FlashAttention-3",
    "fa3_jax": "FlashAttention-3 in JAX",
    "tokamax": "tokamax",
    "flex": "FlexAttention",
}
_SECTIONS = {"delta rule": "GKR", "linear attention": "L", "softmax": "SD", "layers": "CN"}  # by their labels' initials
_MMA_PEERS = "fla@80", "fa2"  # those that run on mma.sync
_PROFILED = "G2", "K1", "L2", "L7", "S4"
_NOISE = 0.05  # a smaller loss is within the spread from run to run
_LONG_GAPS = 1.2  # the wall clock over the kernels' time, from which it is shown


class SpeedUp(NamedTuple):
    factor: float
    peer: str


class Bar(NamedTuple):
    length: float
    text: str


def _timed(case: Case) -> dict[str, Figures]:
    return {name: figures for name, figures in case["contenders"].items() if "failed" not in figures}


def _peers(case: Case) -> dict[str, Figures]:
    return {name: figures for name, figures in _timed(case).items() if name in PEER_NAMES}


def _cases(results: Results) -> dict[str, Case]:
    return {label: case for label, case in results["cases"].items() if "default" in _timed(case)}


def speed_ups(case: Case) -> dict[str, SpeedUp]:
    """The default's speed-up in each pass, over the peer that is fastest in that pass."""
    found = {}
    for which, ours in case["contenders"]["default"].items():
        if times := {name: figures[which]["time"] for name, figures in _peers(case).items() if which in figures}:
            fastest = min(times, key=times.__getitem__)
            found[which] = SpeedUp(times[fastest] / ours["time"], PEER_NAMES[fastest])
    return found


def _implementation(kernels: dict[str, float]) -> str:
    """What the default took, from the names of the kernels that ran."""
    names = " ".join(kernels)
    if found := [name for name in ("cudnn", "mosaic") if name in names]:
        return " + ".join(found)
    return "triton" if re.search(r"\b(delta|channels|gla|linear|softmax|latent|conv|layer)_", names) else "xla"


def _bars(case: Case) -> dict[str, Bar]:
    return {which: Bar(factor, f"{factor:.2f} × {peer}") for which, (factor, peer) in speed_ups(case).items()}


def headline_cases(results: Results) -> dict[str, Case]:
    """The README's cases that were timed beside a peer, by their titles."""
    contested = {label: case for label, case in _cases(results).items() if _peers(case)}
    return {title: contested[label] for label, title in HEADLINES.items() if label in contested}


def _headlines(results: Results) -> dict[str, dict[str, Bar]]:
    return {title: _bars(case) for title, case in headline_cases(results).items()}


def headline_chart(results: Results) -> "Figure":
    from matplotlib.figure import Figure

    rows = _headlines(results)
    longest = max(bar.length for row in rows.values() for bar in row.values())
    figure = Figure(figsize=(10, 1.1 + 0.3 * len(rows)), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, (which, title) in zip(panels, TITLES.items(), strict=True):
        for place, row in enumerate(rows.values()):
            if which in row:
                factor, text = row[which]
                colour = "#c9553d" if factor < 1 - _NOISE else "#9aa5b1" if factor < 1 + _NOISE else "#2f7ab9"
                panel.barh(place, factor, 0.68, color=colour)
                panel.text(max(factor, 1), place, f" {text}", va="center", fontsize=9)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=title, xlim=(0, 1.45 * max(longest, 1.5)), xticks=range(int(longest) + 2))
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(axis="y", length=0)
    panels[0].set_yticks(range(len(rows)), list(rows))
    panels[0].set_ylim(len(rows) - 0.4, -0.6)
    figure.suptitle(f"Speed-up over the fastest peer timed, on one {results['card']}")
    return figure


def _times(figures: Figures, key: str = "time") -> str:
    """Forward / forward + backward."""
    values = (figures[which][key] for which in TITLES if which in figures)
    return " / ".join(f"{value:.1f}".removesuffix(".0") if value < 20 else f"{value:.0f}" for value in values)


def _markdown(heads: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [heads, ["---"] * len(heads), *rows]) if rows else ""


def _section(results: Results, initials: str) -> str:
    rows = []
    for label, case in _cases(report.only(results, initials)).items():
        ours = case["contenders"]["default"]
        peers = "; ".join(f"{PEER_NAMES[name]} {_times(figures)}" for name, figures in _peers(case).items())
        factors = " / ".join(f"{found.factor:.2f}" for found in speed_ups(case).values())
        floor = " / ".join(f"{time:.0f}" for time in case["floor"].values())
        taken = " / ".join(dict.fromkeys(_implementation(one_pass["kernels"]) for one_pass in ours.values()))
        rows.append([label, case["shape"], _times(ours), taken, floor, peers, factors])
    columns = 7 if any(row[-1] for row in rows) else 5
    heads = ["case", "shape", "default", "runs on", "floor", "peers", "speed-up"]
    return _markdown(heads[:columns], [row[:columns] for row in rows])


def _named_implementations(results: Results) -> str:
    def ours(case: Case) -> dict[str, Figures]:
        timed = _timed(case)
        return {name: timed[name] for name in timed if name not in PEER_NAMES and not stand_in.split(name)[1]}

    cases = {label: case for label, case in _cases(results).items() if len(ours(case)) > 1}
    names = list(dict.fromkeys(name for case in cases.values() for name in ours(case)))
    rows = [
        [label, case["shape"], *(_times(ours(case).get(name, {})) for name in names)] for label, case in cases.items()
    ]
    return _markdown(["case", "shape", *names], rows)


def _other_cards(results: Results) -> str:
    names, rows = ("triton@80", "triton@89"), []
    for label, case in results["cases"].items():
        timed = _timed(case)
        if any(name in timed for name in names):
            peers = (
                f"{PEER_NAMES[stand_in.split(name)[0]]} {_times(timed[name])}" for name in _MMA_PEERS if name in timed
            )
            rows.append([label, case["shape"], *(_times(timed.get(name, {})) for name in names), "; ".join(peers)])
    return _markdown(["case", "shape", "sm_80's configs", "sm_89's configs", "a peer on mma.sync"], rows)


def _whole_model(model: Results) -> str:
    """From the file of `benchmarks.whole_model`, which may hold only some of its parts."""
    inference = model.get("inference", {})
    parts = {
        "a decoded token": inference.get("token"),
        "a prefill of 4096": inference.get("prefill"),
        "a training step on 4 × 4096 packed tokens": model.get("training"),
        "the same on `xla`": model.get("training on xla"),
    }
    rows = [
        [title, *(f"{figures[key] / 1e3:.4g}" for key in ("time", "wall")), f"{figures['launches']:.0f}"]
        for title, figures in parts.items()
        if figures
    ]
    text = f"These are from an {' and an '.join(sorted({part['card'] for part in model.values()}))}."
    if wait := model.get("first token"):
        text += f" The first token takes {wait['first']:.0f} s on a first run, and {wait['second']:.0f} s on a second."
    return f"{_markdown(['of', 'kernels, ms', 'wall clock, ms', 'launches'], rows)}\n\n{text}"


def _training_ratio(model: Results) -> str:
    if not {"training", "training on xla"} <= model.keys():
        return ""
    ratio, card = model["training on xla"]["time"] / model["training"]["time"], model["training"]["card"]
    return f"A whole model like Qwen3.5-2B trains {ratio:.1f} times as fast on these kernels as on `xla`, on an {card}."


def _has_long_gaps(figures: Figures) -> bool:
    return any(one_pass["wall"] > _LONG_GAPS * one_pass["time"] for one_pass in figures.values())


def _is_disturbed(figures: Figures) -> bool:
    return any(one_pass["time"] > timing.DISTURBED * one_pass["wall"] for one_pass in figures.values())


def _wall_clock(results: Results) -> str:
    rows = []
    for label, case in _cases(results).items():
        shown = {"default": case["contenders"]["default"]} | _peers(case)
        if label[0] == "N" or (label[0] != report.LENGTHS and any(map(_has_long_gaps, shown.values()))):
            for name, figures in shown.items():
                launches = _times(figures, "launches") if "launches" in figures["forward"] else ""
                row = [label, case["shape"]] if name == "default" else ["", ""]
                rows.append([*row, PEER_NAMES.get(name, name), _times(figures), _times(figures, "wall"), launches])
    return _markdown(["case", "shape", "of", "kernels", "wall clock", "launches"], rows)


def _kernels(results: Results) -> str:
    rows = []
    for label, case in _cases(results).items():
        if label in _PROFILED:
            training = case["contenders"]["default"]["training"]
            large = {name: time for name, time in training["kernels"].items() if time > 0.03 * training["time"]}
            names = (
                re.sub(r"^void |_mosaic_gpu_kernel|generated_fort_native_|_wgmma.*|[<(].*", "", name) for name in large
            )
            shares = ", ".join(f"`{name}` {time:.0f}" for name, time in zip(names, large.values(), strict=True))
            rows.append([label, case["shape"], shares])
    return _markdown(["case", "shape", "the kernels of a training step"], rows)


def _run(results: Results) -> str:
    """Names the card and the versions, the figures of an earlier day or of older code, and the failures."""
    runs = [(label, name, case) for label, case in results["cases"].items() for name in case["contenders"]]
    taken = {(label, name): case["taken"][name] for label, name, case in runs}
    last = max(taken.values(), key=lambda one: (one["source"].startswith("pallas-attn"), one["run"]))
    last_day = last["run"][:10]
    earlier = collections.defaultdict(list)
    for (label, name), one in taken.items():
        is_older_code = one["source"].startswith("pallas-attn") and one["source"] != last["source"]
        if is_older_code or one["run"][:10] < last_day:
            earlier[f"{one['source']}, on {one['run'][:10]}"].append(label if "@" not in name else f"{label} ({name})")
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    lines = [f"Figures are from one {results['card']}, with {versions}."]
    if earlier:
        lines.append("These were timed on an earlier day, or with other code:\n")
        lines += [f"- {source}: {', '.join(dict.fromkeys(labels))}" for source, labels in sorted(earlier.items())]
    if disturbed := [label for label, case in _cases(results).items() if _is_disturbed(case["contenders"]["default"])]:
        walls = (f"{label} ({_times(results['cases'][label]['contenders']['default'], 'wall')})" for label in disturbed)
        lines.append(f"\nThese times are too long, as they exceed the wall clock in brackets: {', '.join(walls)}.")
    if failed := [f"{PEER_NAMES.get(name, name)} on {label}" for label, name, case in runs if name not in _timed(case)]:
        lines.append(f"\nThese failed, and have no time: {', '.join(failed)}.")
    return "\n".join(lines)


def _chart_with_its_text(results: Results) -> str:
    """The alternative text has the chart's figures, for whoever cannot see it."""
    rows = [f"{title}: {' / '.join(bar.text for bar in row.values())}" for title, row in _headlines(results).items()]
    return f"![Speed-ups, forward / forward + backward. {'. '.join(rows)}](benchmarks/results/headlines.png)"


def recorded() -> tuple[Results, Results]:
    """The results of the cases, and of the whole model."""
    cases, model = (json.loads((RESULTS / f"{name}.json").read_text()) for name in ("latest", "model"))
    return cases, model


def rewritten(page: str, results: Results, model: Results) -> str:
    parts = {name: _section(results, initials) for name, initials in _SECTIONS.items()} | {
        "headlines": _chart_with_its_text(results),
        "run": _run(results),
        "implementations": _named_implementations(results),
        "other cards": _other_cards(results),
        "whole model": _whole_model(model),
        "training ratio": _training_ratio(model),
        "wall clock": _wall_clock(results),
        "kernels": _kernels(results),
    }

    def replacement(match: re.Match[str]) -> str:
        return "\n\n".join(filter(None, [f"<!-- {match[1]} -->", parts[match[1]], "<!-- end -->"]))

    return re.sub(r"<!-- ([a-z ]+) -->\n.*?<!-- end -->", replacement, page, flags=re.DOTALL)


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.manual", description=__doc__).parse_args()
    results, model = recorded()
    headline_chart(results).savefig(RESULTS / "headlines.png", dpi=110)
    if report.only(results, report.LENGTHS)["cases"]:
        report.length_chart(results).savefig(RESULTS / "lengths.png", dpi=110)
    for page in PAGES:
        page.write_text(rewritten(page.read_text(encoding="utf-8"), results, model), encoding="utf-8")


if __name__ == "__main__":
    main()
