import csv
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_edge_provider.agent.drivers.litert import log as litert_log
from airflow_edge_provider.agent.drivers.litert.benchmark import checked
from airflow_edge_provider.agent.task import WorkError
from tests.standins.recordings import RECORDINGS, needs_recordings

# Synthetic.
TIMINGS = """\
INFO: count=2 first=900 curr=800 min=800 max=900 avg=850 std=50
INFO: count=50 first=700 curr=650 min=600 max=990 avg=710.5 std=9 p5=610 median=705 p95=900
INFO: Inference timings in us: Init: 2000, First inference: 900, Warmup (avg): 850, Inference (avg): 710.5
"""
APPLIED = "Explicitly applied GPU delegate, and the model graph will be completely executed.\n"
GPU = {"delegate": "gpu", "options": {}}


def starts_in(text):
    """A recording may hold several starts of the program."""
    return [litert_log.parse(start) for start in text.split("STARTING!")[1:]]


@needs_recordings
def test_every_benchmark_model_recording_gives_its_listed_values():
    with open(RECORDINGS / "SOURCES.tsv") as stream:
        listed = {row["file"]: row["expected"] for row in csv.DictReader(stream, delimiter="\t")}
    logs = sorted(RECORDINGS.glob("benchmark_model/*"))
    assert len(logs) >= 5
    for log in logs:
        expected = listed[f"benchmark_model/{log.name}"]
        reports = starts_in(log.read_text())
        first, count = reports[0], re.match(r"(\d+) runs", expected)
        assert len(reports) == (int(count[1]) if count else 1)
        assert all(report.summary for report in reports)
        means = [float(mean) / 1e3 for mean in re.findall(r"avg_us=([\d.e+]+)", expected)]
        assert [first.summary["mean"], reports[-1].summary["mean"]] == pytest.approx([means[0], means[-1]])
        slowest = max(first.rows, key=lambda row: row["ms"], default=None)
        found = {
            r"init_us=(\S+)": f"{first.load_ms * 1e3:.0f}",
            r"overall_mb=(\S+)": str(first.memory_mb),
            r"rows=(\d+)": str(len(first.rows)),
            r"slowest=(.*)ms": slowest and "{op_type} node {node} {ms}".format(**slowest),
            r"partial, (\d+) kernel": "complete" if first.complete else str(sum(first.kernels.values())),
            r"(full) delegation": first.complete and "full",
        }
        for pattern, value in found.items():
            if wanted := re.search(pattern, expected):
                assert value == wanted[1], (log.name, pattern)


@needs_recordings
def test_space_aligned_tables_are_read_too():
    tiny = litert_log.parse_table((RECORDINGS / "litert_local/profile_summary_tiny.txt").read_text())
    slowest = max(tiny, key=lambda row: row["ms"])
    assert (len(tiny), slowest["node"], slowest["ms"], slowest["calls"]) == (8, 1, 0.029, 20)
    rows = litert_log.parse_table(
        (RECORDINGS / "litert_local/profile_summary_mobilenet_like.txt").read_text()
    )
    kinds = [row["op_type"].split()[-1] for row in rows]
    assert (len(rows), kinds.count("GEMM"), kinds.count("DWConv")) == (66, 35, 17)


@needs_recordings
def test_a_recorded_delegate_that_took_nothing_is_seen():
    reports = starts_in((RECORDINGS / "benchmark_model/xnnpack_multi_riscv.log").read_text())
    assert [report.kernels.get("XNNPACK") for report in reports].count(0) == 3


def test_the_summary_is_of_the_timed_runs_not_the_warm_up():
    assert litert_log.parse(TIMINGS).summary == {"count": 50, "median": 0.705, "mean": 0.7105, "min": 0.6}


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("\t[node type]\t[start]\t[first]", "\tCONV 2D\t0.000\t9.000"),  # older builds have a start column
        ("      [node type]   [first]", "      CONV 2D     9.000"),
    ],
)
def test_a_table_is_read_by_its_header_and_not_from_the_initialisation(header, row):
    def table(ms):
        columns = f"{header}\t[avg ms]\t[%]\t[times called]\t[Name]"
        return f"=== Run Order ===\n{columns}\n{row}\t{ms}\t-nan%\t2\t[a:b]:7\n\n"

    start = f"Profiling Info for Benchmark Initialization:\n{table(99)}"
    text = f"{start}Operator-wise Profiling Info for Regular Benchmark Runs:\n{table(1.5)}"
    assert litert_log.parse(text).rows == [
        {"op_type": "CONV 2D", "name": "a:b", "node": 7, "ms": 1.5, "calls": 2}
    ]
    assert litert_log.parse(start).rows == []


@pytest.mark.parametrize(
    "words", ["Peak memory footprint", "Memory footprint delta from the start of the tool"]
)
def test_memory_in_both_wordings(words):
    assert litert_log.parse(f"{words} (MB): init=1 overall=27.5").memory_mb == 27.5


def test_a_single_run_is_its_own_median():
    text = re.sub(r"count=50.*", "count=1 curr=2.5e+06", TIMINGS)
    assert litert_log.parse(text).summary == {"count": 1, "median": 2500, "mean": 2500, "min": 2500}


@given(st.integers(0, len(TIMINGS)), st.text(max_size=40))
def test_a_cut_or_noisy_log_gives_the_right_figures_or_none(length, noise):
    summary = litert_log.parse(f"{noise}\n{TIMINGS[:length]}").summary
    assert summary in (None, litert_log.parse(TIMINGS).summary)


def test_refusals_are_read_from_both_delegates():
    text = (
        "ERROR: Following operations are not supported by GPU delegate:\nDEQUANTIZE:\n"
        "CUSTOM NonMax: no kernel\n3 operations will run on the GPU, and the remaining 2 on the CPU.\n"
        "WARNING: Operator GELU (v1) refused by NNAPI delegate: Unsupported operation type.\n"
    )
    assert litert_log.parse(text).refusals == [
        "DEQUANTIZE:",
        "CUSTOM NonMax: no kernel",
        "GELU: Unsupported operation type.",
    ]


@pytest.mark.parametrize(
    ("text", "code", "message"),
    [
        (TIMINGS, 0, "took no layer"),
        (
            APPLIED
            + "ERROR: Restored original execution plan after delegate application failure.\n"
            + TIMINGS,
            0,
            "took no",
        ),
        ("WARN: Unconsumed cmdline flags: --use_gpu=true\n" + TIMINGS, 0, "does not know --use_gpu"),
        (APPLIED + TIMINGS, 137, "SIGKILL"),
        (APPLIED, 0, "printed no timings"),
        ("ERROR: Failed to apply GPU delegate.\nERROR: Benchmarking failed.\n", 1, "Failed to apply GPU"),
    ],
)
def test_a_process_that_did_not_do_as_told_is_an_error(text, code, message):
    assert checked(GPU, APPLIED + TIMINGS, 0).summary
    with pytest.raises(WorkError, match=message):
        checked(GPU, text, code)


@pytest.mark.parametrize("gap", ["\t", "   "])
@given(st.lists(st.from_regex(r"[a-z_]{1,9}(2d)? [0-9]{1,3}", fullmatch=True), min_size=1, max_size=3))
def test_the_gpu_delegates_kernels_may_end_in_a_number(gap, nodes):
    kernel = " -> ".join(nodes)
    header = ["[node type]", "[first]", "[avg ms]", "[%]", "[cdf%]", "[mem KB]", "[times called]", "[Name]"]
    row = [kernel, "0.265", "0.272", "15.773%", "15.773%", "0.000", "1", f"Delegate/{kernel}:3"]
    assert litert_log.parse_table(f"= Run Order =\n{gap.join(header)}\n{gap.join(row)}\n") == [
        {"op_type": kernel, "name": f"Delegate/{kernel}", "node": 3, "ms": 0.272, "calls": 1}
    ]


@given(st.lists(st.sampled_from(["1", "0.5", "nan", "-nan%", "7%", "1e+03", "a", "²", "a:²"]), max_size=8))
def test_no_row_of_the_table_costs_the_timings(cells):
    table = "= Run Order =\n[node type]\t[avg ms]\t[%]\t[times called]\t[Name]\n" + "\t".join(cells)
    assert litert_log.parse(TIMINGS + table).summary == litert_log.parse(TIMINGS).summary
