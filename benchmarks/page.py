"""The performance page and its chart, from the benchmarks' results."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from matplotlib.figure import Figure

from benchmarks.matrix import FEATURES

HERE = Path(__file__).parent
DOCS = HERE.parent / "docs"


def _duration(seconds):
    if seconds is None:
        return "-"
    value, unit = (1e3 * seconds, "ms") if seconds < 0.9995 else (seconds, "s")
    return f"{value:.{0 if value >= 20 else 1 if value >= 2 else 2}f} {unit}"


def _times(ratio):
    return f"{ratio:.{0 if ratio >= 30 else 1}f}x"


def _count(number):
    for size, suffix in ((1_000_000, "M"), (1_000, "k")):
        if number >= 10 * size or (number >= size and suffix == "M"):
            return f"{number / size:g}{suffix}"
    return f"{number:,}"


def _case(row):
    title = f"{row['members']} x {_count(row['parameters'])}"
    if row["dropouts"]:
        title += f", {row['dropouts'] / row['members']:.0%} drop"
    if row["weighted"]:
        title += ", weighted"
    return title if row["protocol"] == "masking" else f"{title}, {row['protocol']}"


def _machine():
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    packages = ", ".join(f"{p} {version(p)}" for p in ("numpy", "numba", "cryptography", "flwr"))
    processor = name[1] if name else platform.processor()
    return (
        f"{os.cpu_count()} cores of an {processor}; Python {platform.python_version()}, {packages}"
    )


def _chart(rows, path):
    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        theirs = axes.barh(place - 0.2, row["peer_seconds"], 0.38, color="#a6adba")
        ours = axes.barh(place + 0.2, row["seconds"], 0.38, color="#0d857a")
        ratio = _times(row["peer_seconds"] / row["seconds"])
        axes.bar_label(theirs, [_duration(row["peer_seconds"])], padding=3, fontsize=9)
        axes.bar_label(
            ours, [f"{_duration(row['seconds'])}, {ratio} faster"], padding=3, fontsize=9
        )
    axes.legend([theirs, ours], ["Flower SecAgg+", "veilsum"], frameon=False)
    axes.set_yticks(range(len(rows)), map(_case, rows))
    axes.set_xlabel("CPU seconds of a steady round, all parties together")
    axes.margins(x=0.1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def write_page(results):
    environment = Environment(
        loader=FileSystemLoader(HERE),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"time": _duration, "times": _times, "count": _count, "case": _case}
    template = environment.get_template("performance.md.jinja")
    page = template.render(machine=_machine(), features=list(FEATURES), **results)
    (DOCS / "performance.md").write_text(page)
    _chart(results["rounds"], DOCS / "images" / "performance.png")
