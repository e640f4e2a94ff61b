"""Figures as people read them, the same in the terminal, the log and the pages."""

from __future__ import annotations

from collections.abc import Sequence

from airflow_edge_provider.records import Cell, LayerChange, TensorSpec


def ms(value: float | None) -> str | None:
    if value is None:
        return None
    return f"{value:.0f} ms" if abs(value) >= 100 else f"{value:.3g} ms"


def megabytes(size_bytes: int | None) -> str | None:
    if size_bytes is None:
        return None
    return f"{size_bytes / 1e6:.1f} MB" if size_bytes >= 1_000_000 else f"{size_bytes / 1e3:.1f} kB"


def change(ratio: float | None, ci95: tuple[float, float] | None = None) -> str | None:
    if ratio is None:
        return None
    interval = f" ({ci95[0] - 1:+.1%} to {ci95[1] - 1:+.1%})" if ci95 and ci95[0] != ci95[1] else ""
    return f"{ratio - 1:+.1%}{interval}"


def layer_change(each: LayerChange) -> str:
    state = "new " if each.baseline_ms is None else "removed " if each.candidate_ms is None else ""
    kind = f" ({each.op_type})" if each.op_type and each.op_type not in each.name else ""
    return f"{state}{each.name}{kind} {'+' if each.change_ms > 0 else ''}{ms(each.change_ms)}"


def specs(tensors: Sequence[TensorSpec]) -> str:
    def shape(spec: TensorSpec) -> str:
        return (
            "?" if spec.shape is None else ", ".join("?" if dim is None else str(dim) for dim in spec.shape)
        )

    return "; ".join(f"{spec.name}: {spec.dtype}[{shape(spec)}]" for spec in tensors)


def cell_change(cell: Cell) -> str | None:
    if cell.verdict is None:
        return None
    if cell.sha256 == cell.baseline_sha256:
        return "unchanged model"
    return f"{cell.verdict} {change(cell.ratio, cell.ratio_ci95)}"


def cell_accuracy(cell: Cell) -> str | None:
    if not cell.verified:
        return "unverified"
    if cell.top1_agreement is not None:
        return f"{cell.top1_agreement:.1%} agree"
    return None if cell.cosine is None else f"cosine {cell.cosine:.4f}"


CELL_HEADER = ("model", "device", "variant", "status", "median", "against baseline", "accuracy", "best")


def cell_row(cell: Cell) -> list[str]:
    figures = [ms(cell.median_ms), cell_change(cell), cell_accuracy(cell)]
    return [*cell.key, cell.status, *(each or "-" for each in figures), "best" if cell.best else ""]


def cell_table(cells: Sequence[Cell]) -> list[str]:
    """Aligned lines, for a log."""
    rows = [list(CELL_HEADER), *map(cell_row, cells)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
