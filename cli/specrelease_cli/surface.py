"""A profile's surface, as a table and as a plot."""

from itertools import groupby
from typing import TYPE_CHECKING

from matplotlib import colormaps
from rich import box
from rich.console import Console
from rich.table import Table

from specrelease_evidence.figures import styled, svg_of

if TYPE_CHECKING:
    from specrelease_runtime.certify.surface import Measurements, TimedShape

_MOST_DEPTHS_SHOWN = 6


def print_surface(measurements: "Measurements") -> None:
    shapes = _by_shape(measurements)
    depths = sorted({cell.depth for cell in measurements.rounds} - {0})
    depths = depths[:: -(-len(depths) // _MOST_DEPTHS_SHOWN) or 1]
    table = Table(
        box=box.SIMPLE_HEAD,
        caption="At K>0, a round's time over that at K=0: the tokens that each request must "
        "commit in it to break even.",
        caption_justify="left",
        collapse_padding=True,
    )
    for name in ("Batch", "Context", "Rounds", "K=0 ms", "p99", *(f"K={it}" for it in depths)):
        table.add_column(name, justify="right")
    for (batch, context), cells in shapes.items():
        plain = cells[0]
        tail = plain.total.p99 if plain.total else plain.seconds
        ratios = (
            f"{cells[it].seconds / plain.seconds:.2f}" if it in cells else "" for it in depths
        )
        times = f"{1e3 * plain.seconds:.1f}", f"{1e3 * tail:.1f}"
        table.add_row(str(batch), str(context), str(plain.count), *times, *ratios)
    console = Console(highlight=False)
    console.print(table)
    if plane := measurements.plane:
        console.print(
            f"Verifying takes about {1e3 * plane.fixed:.3g} ms, {1e3 * plane.per_row:.3g} ms a row "
            f"and {1e6 * plane.per_context_token:.3g} ms for 1,000 tokens of context. That fit is "
            f"off by {plane.residuals.p50:.0%} at the median and {plane.residuals.p95:.0%} at p95."
        )


def surface_svg(measurements: "Measurements") -> str:
    """A panel for each batch, with a line for each context from the median to the p95."""
    shapes = _by_shape(measurements)
    batches = sorted({batch for batch, _ in shapes})
    columns = min(len(batches), 5) or 1
    rows = -(-len(batches) // columns) or 1
    longest = max((context for _, context in shapes), default=1)
    with styled(max(2.0 * columns, 5), 2.6 * rows + 0.3) as figure:
        for place, batch in enumerate(batches):
            axes = figure.add_subplot(rows, columns, place + 1)
            for (_, context), cells in (it for it in shapes.items() if it[0][0] == batch):
                colour = colormaps["viridis"](0.85 * context.bit_length() / longest.bit_length())
                medians = [1e3 * it.seconds for it in cells.values()]
                tails = [1e3 * (it.total.p95 if it.total else it.seconds) for it in cells.values()]
                axes.plot(list(cells), medians, marker=".", color=colour, label=f"{context:,}")
                axes.fill_between(list(cells), medians, tails, color=colour, alpha=0.2, lw=0)
            axes.set(title=f"Batch {batch}", xlabel="K", ylim=(0, None))
            axes.locator_params(axis="x", integer=True)
            axes.legend(fontsize=7, handlelength=1, labelspacing=0.2)
        figure.supylabel("Round, ms", fontsize=9)
        figure.suptitle("Median to p95, with a line for each context in tokens", fontsize=9)
        return svg_of(figure)


def _by_shape(measurements: "Measurements") -> "dict[tuple[int, int], dict[int, TimedShape]]":
    grouped = groupby(measurements.rounds, lambda it: (it.batch, it.context or 0))
    shapes = {shape: {cell.depth: cell for cell in cells} for shape, cells in grouped}
    return {shape: cells for shape, cells in shapes.items() if 0 in cells}
