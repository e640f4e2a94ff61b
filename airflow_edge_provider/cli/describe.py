"""A record, for a person."""

from __future__ import annotations

import shutil

from airflow_edge_provider.accuracy.gate import describe_accuracy
from airflow_edge_provider.cli.output import print_json, print_line, print_pairs, print_table
from airflow_edge_provider.records import (
    Accuracy,
    Artifact,
    Bisection,
    Cell,
    Code,
    Comparison,
    Contrast,
    Failure,
    Generation,
    Invocation,
    Measured,
    Night,
    Profile,
    Record,
    Sustained,
    Sweep,
    words,
)
from airflow_edge_provider.records.details import Placement
from airflow_edge_provider.report.summary import CELL_HEADER, cell_accuracy, cell_change, cell_row

_WIDE_TERMINAL = 140  # columns that the full table of cells needs


def _accuracy(accuracy: Accuracy | None) -> str | None:
    if accuracy is None:
        return None
    state = "unverified" if not accuracy.verified else "passed" if accuracy.passed else "FAILED"
    largest = "" if accuracy.max_diff is None else f"; largest difference {accuracy.max_diff:.2g}"
    return f"{state}: {describe_accuracy(accuracy)}{largest}"


def _contrast(contrast: Contrast | None) -> dict[str, object]:
    if contrast is None:
        return {}
    figures = "the same file" if contrast.identical else words.change(contrast.ratio, contrast.ci95)
    phases = {
        name: f"{phase.verdict}: {words.change(phase.ratio, phase.ci95)}"
        for name, phase in contrast.phases.items()
    }
    tail = contrast.tail
    return {
        "differences": "; ".join(contrast.differences),
        "verdict": f"{contrast.verdict}: {figures}",
        **phases,
        "tail": f"{tail.verdict}: {words.tail(tail)}" if tail and tail.verdict else None,
        "medians": f"baseline {words.ms(contrast.baseline_ms)}, candidate {words.ms(contrast.candidate_ms)}",
        "because of": ", ".join(map(words.layer_change, contrast.layer_changes)),
        "outputs": contrast.accuracy
        and f"{'agree' if contrast.accuracy.passed else 'DIFFER'}: {describe_accuracy(contrast.accuracy)}",
    }


def _sustained(run: Sustained | None) -> dict[str, object]:
    if run is None:
        return {}
    trends = [f"{run.duration_s:g} s"]
    if run.slowdown is not None:
        trends.append(f"latency {words.change(run.slowdown)} from early to late")
    if run.memory_growth_mb is not None:
        trends.append(f"memory {run.memory_growth_mb:+.1f} MB")
    found = {
        words.label_of(item.kind): item.detail for item in run.findings if item.kind != "missed_deadlines"
    }
    return {"sustained": ", ".join(trends), "deadlines": words.deadlines(run), **found}


def _print_points(sweep: Sweep) -> None:
    rows = [
        {
            "": f"#{index + 1}",
            **{name: words.setting(name, point.settings[name]) for name in sweep.varied},
            "median": words.ms(point.latency_ms.median) if point.latency_ms else "failed",
            "throughput": words.throughput(point.samples_per_s),
            "generation": words.generation(point.generation),
            "peak memory": words.memory(point.peak_memory_mb),
            "energy": words.energy(point.energy_mj),
            "latency cannot be told from": words.point_numbers(point.latency_ties) or None,
        }
        for index, point in enumerate(sweep.points)
    ]
    header = [title for title in rows[0] if any(row[title] for row in rows)]
    print_line("")
    print_table(header, ([row[title] for title in header] for row in rows))
    for index, point in enumerate(sweep.points):
        if point.error:
            print_line(f"#{index + 1}: {point.error}")


def _run_with(record: Measured) -> str | None:
    return words.run_settings(record.settings.get("shapes"), record.settings.get("threads"))


def _generation(rates: Generation | None) -> dict[str, object]:
    if rates is None:
        return {}
    return {
        "first token": words.ms(rates.time_to_first_token_ms),
        "prefill": f"{rates.prefill_tokens_per_s:.1f} tokens/s over {rates.prompt_tokens} tokens",
        "decode": f"{rates.decode_tokens_per_s:.1f} tokens/s over {rates.new_tokens} tokens",
    }


def _profile(record: Profile) -> dict[str, object]:
    latency = record.latency_ms
    interval = f" (95%: {words.ms(latency.ci95[0])} to {words.ms(latency.ci95[1])})" if latency.ci95 else ""
    spread = {"min": latency.min, "mean": latency.mean, "p90": latency.p90, "p99": latency.p99}
    units = record.layers_by_compute_unit or {}
    return {
        "median": f"{words.ms(latency.median)}{interval}",
        "run with": _run_with(record),
        "spread": ", ".join(f"{name} {words.ms(value)}" for name, value in spread.items() if value),
        "runs": f"{record.runs} in {record.processes} processes",
        **_generation(record.generation),
        "fps": record.fps and f"{record.fps:.1f}",
        "throughput": words.throughput(record.samples_per_s),
        "real-time factor": record.real_time_factor and f"{record.real_time_factor:.3g}",
        "load": words.ms(record.load_ms),
        "peak memory": words.memory(record.peak_memory_mb),
        "model memory": words.memory(record.model_memory_mb),
        "energy": record.energy_mj
        and f"{words.energy(record.energy_mj)} for one run ({record.energy_sensor})",
        "layers": ", ".join(f"{count} on {unit}" for unit, count in units.items()),
        "on the CPU": ", ".join(record.cpu_fallback_layers),
        "layer times": record.layers_profile_id and f"in {record.layers_profile_id}",
        **_contrast(record.comparison),
        **_sustained(record.sustained),
    }


def _placement(placement: Placement | None) -> str | None:
    if not placement:
        return None
    counts = f"NPU partitions: {placement['partitions']}, layers on the CPU: {len(placement['cpu_layers'])}"
    return f"{counts} ({placement['compiler']})"


def _advice(record: Record) -> str | None:
    return next((warning.text for warning in record.coded_warnings if warning.code == Code.NO_GAIN), None)


def _fields(record: Record) -> dict[str, object]:
    match record:
        case Artifact():
            plain = {key: value for key, value in record.details.items() if type(value) in (int, float, str)}
            return {
                "file": record.uri,
                "size": f"{words.megabytes(record.size_bytes)}{', from the cache' if record.cached else ''}",
                "inputs": words.specs(record.input_specs),
                "outputs": words.specs(record.output_specs),
                "accuracy": _accuracy(record.accuracy) or (None if record.verified else "unverified"),
                "placement": _placement(record.details.get("placement")),
                **{key.replace("_", " "): value for key, value in plain.items() if len(str(value)) < 60},
            }
        case Profile():
            return _profile(record)
        case Invocation():
            outputs = words.specs(record.output_specs)
            facts = {"file": record.uri, "outputs": outputs, "accuracy": _accuracy(record.accuracy)}
            return facts | {"reused": record.reused and words.reused(record.reused)}
        case Comparison():
            return _contrast(record) | {"run with": _run_with(record)}
        case Sweep():
            return dict(words.best_points(record))
        case Bisection():
            return {"answer": record.summary, "first bad": record.first_bad, "last good": record.last_good}
        case Failure():
            return {"status": record.status, "cause": record.cause, "remedy": record.remedy}
    return {}


def headline(record: Record) -> str:
    """The one figure or word that a list shows."""
    role = "baseline: " if getattr(record, "is_baseline", False) else ""
    unverified = "" if getattr(record, "verified", True) else ", unverified"
    match record:
        case Artifact():
            advice = ", no gain: keep FP32 or FP16" if _advice(record) else ""
            size = words.megabytes(record.size_bytes)
            return f"{record.format} {record.precision}, {size}{unverified}{advice}"
        case Profile():
            settings = f" ({text})" if (text := _run_with(record)) else ""
            return f"{role}{record.precision} {words.ms(record.latency_ms.median)}{settings}{unverified}"
        case Invocation():
            return f"{role}{record.precision} {(_accuracy(record.accuracy) or '').partition(':')[0]}".strip()
        case Comparison():
            return f"{record.verdict} {words.change(record.ratio)}"
        case Sweep():
            return f"fastest of {len(record.points)}: {words.point(record, record.fastest)}"
    return getattr(record, "status", "")


def tags_of(record: Record) -> str:
    return " ".join(f"{key}={value}" for key, value in record.tags.items())


def _short_row(cell: Cell) -> list[str | None]:
    outcome, *_, best = cell_row(cell)
    latency = [
        words.ms(cell.median_ms),
        words.generation(cell.generation)
        or words.real_time(cell.real_time_factor)
        or words.throughput(cell.samples_per_s),
        words.run_settings(cell.shapes, cell.threads),
    ]
    return [
        outcome,
        f"{cell.label} (best)" if best else cell.label,
        "\n".join(filter(None, latency)) or None,
        cell_change(cell),
        cell_accuracy(cell),
    ]


def _print_cells(cells: list[Cell]) -> None:
    """A narrow terminal would break the words of the full table, so it gets fewer columns."""
    if shutil.get_terminal_size(fallback=(_WIDE_TERMINAL, 0)).columns >= _WIDE_TERMINAL:
        print_table(CELL_HEADER, map(cell_row, cells))
    else:
        print_table(("outcome", "cell", "median", "against baseline", "accuracy"), map(_short_row, cells))


def print_record(record: Record, as_json: bool) -> None:
    if as_json:
        print_json(record.to_dict())
    elif isinstance(record, Night):
        _print_cells(record.cells)
        print_line(f"\n{record.summary}")
        print_line(f"Report: {record.report_uri}")
    else:
        model = getattr(record, "model", None)
        precision = getattr(record, "precision", None)
        head = {
            "advice": _advice(record),
            "id": record.id,
            "name": record.name,
            "model": f"{model} ({precision})" if precision else model,
            "run as": "the baseline of another model" if getattr(record, "is_baseline", False) else None,
            "device": record.where,
            "commit": record.commit,
            "tags": tags_of(record),
        }
        print_pairs(head | _fields(record))
        if isinstance(record, Sweep):
            _print_points(record)
        if isinstance(record, Profile) and record.slowest_layers:
            print_line("")
            layers = record.slowest_layers
            rows = [(layer.name, layer.op_type, layer.compute_unit, words.ms(layer.ms)) for layer in layers]
            print_table(("slowest layers", "operator", "unit", "time"), rows)
    for warning in record.coded_warnings:
        if warning.code not in (Code.FINDING, Code.NO_GAIN):
            print_line(f"Warning: {warning}", "yellow", stderr=True)
