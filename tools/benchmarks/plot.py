"""Draws Stepwell's lead over its fastest peer."""

from collections.abc import Mapping
from pathlib import Path


def draw(leads: Mapping[int, Mapping[str, float]], setting: str, path: Path) -> None:
    """`leads` has a ratio for each number of threads and each workload or job."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(name for ratios in leads.values() for name in ratios))
    figure = Figure(figsize=(8, 0.7 + 0.27 * len(names) * len(leads)), layout="constrained")
    axes, thickness = figure.subplots(), 0.8 / len(leads)
    for n, (threads, ratios) in enumerate(leads.items()):
        places = [names.index(name) - 0.4 + (n + 0.5) * thickness for name in ratios]
        label = f"{threads} thread{'s' * (threads > 1)}"
        bars = axes.barh(places, list(ratios.values()), thickness, label=label)
        axes.bar_label(bars, fmt="%.2f", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.set_xlabel(f"The fastest peer's time over Stepwell's ({setting})")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
