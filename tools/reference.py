"""Write docs/options.md and the operators' stub from the steps' fields: ``make reference``."""

from __future__ import annotations

import inspect
import re
import subprocess
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from airflow_edge_provider import operators
from airflow_edge_provider.accuracy.gate import AccuracyOptions
from airflow_edge_provider.data.options import DataOptions
from airflow_edge_provider.operators.arguments import fields_of, parameter_texts
from airflow_edge_provider.operators.base import DeviceOperator, RemoteOperator, StepOperator
from airflow_edge_provider.options import Location, Template, help_of, mark_of, types_of
from airflow_edge_provider.runtimes.base import RunOptions
from airflow_edge_provider.steps.measure.options import MeasureOptions, TimingOptions

REPO = Path(__file__).parents[1]
PAGE = REPO / "docs" / "options.md"
STUB = REPO / "airflow_edge_provider" / "operators" / "__init__.pyi"

# In the page's order, each with its command.
COMMANDS = {
    "ExportOnnxOperator": "export",
    "OptimizeOnnxOperator": "optimize",
    "OrtQuantizeOperator": "quantize",
    "TrtexecCompileOperator": "compile tensorrt",
    "TfliteCompileOperator": "compile tflite",
    "GenaiCompileOperator": "compile genai",
    "ProfileOperator": "profile",
    "InvokeOperator": "invoke",
    "CompareOperator": "compare",
    "SweepOperator": "sweep",
    "BisectOperator": "bisect",
    "GetOperator": "get",
    "PromoteOperator": "promote",
    "DeviceFarmProfileOperator": "profile --phone",
    "AiHubProfileOperator": "profile --ai-hub",
    "AiHubCompileOperator": "compile tflite --ai-hub",
}
# Options that several steps share are listed once.
_SHARED: dict[str, type[BaseModel]] = {
    "Data": DataOptions,
    "Accuracy": AccuracyOptions,
    "Running": RunOptions,
    "Timing": TimingOptions,
    "Profiling": MeasureOptions,
}
_BASES = {"Every operator": StepOperator, "Waiting": RemoteOperator, "Device": DeviceOperator}
_TYPE_WORDS = {str: "text", int: "integer", float: "number", bool: "boolean", list: "list", dict: "mapping"}

_INTRODUCTION = """\
# Options

<!-- Written by `make reference`. Change the steps' fields, not this page. -->

An option has one name as an [operator's](operators.md) argument, as a [command's](cli.md) flag
(`min_agreement` is `--min-agreement`) and as a [fleet file's](fleet.md#options) key.

| Takes | Means |
|---|---|
| path | A path on the worker, or a URL. In a fleet file, a relative path starts at that file. |
| data | A path to [samples](data.md), or `package.module:function` |
| model | A model. A fleet gives it to its steps, so it is no key there. |
| template | Airflow renders the argument. Paths, data and models are templates too. |
"""
_STUB_HEAD = """\
# Written by `make reference`. Change the steps' fields, not this file.

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from airflow.sdk import XComArg

from airflow_edge_provider.operators.base import DeviceOperator, RemoteOperator, StepOperator

"""


def _takes(field: FieldInfo) -> str:
    location = mark_of(field, Location)
    words = _TYPE_WORDS | ({str: location.of.replace("file", "path")} if location else {})
    if location and location.of == "model":
        words[dict] = "model"  # a record
    if location and str not in types_of(field):
        words[list] = f"list of {words[str]}s"
    found = [
        f"`{kind}`" if isinstance(kind, str) else words.get(kind, "function") for kind in types_of(field)
    ]
    suffix = "; required" * field.is_required() + "; template" * bool(
        mark_of(field, Template) and not location
    )
    return ", ".join(dict.fromkeys(found)) + suffix


def _cell(text: str) -> str:
    """Mappings, flags and names become code."""
    return re.sub(
        r"\{.*?\}+(?=[,;.]? |\.$)|--[\w=-]+|package\.module:function|\b\w+_[\w.=]*\w", r"`\g<0>`", text
    )


def _table(fields: Mapping[str, FieldInfo]) -> str:
    rows = [f"| `{name}` | {_takes(field)} | {_cell(help_of(field))} |" for name, field in fields.items()]
    return "\n".join(["| Option | Takes | Meaning |", "|---|---|---|", *rows])


def _apart_from(fields: Mapping[str, FieldInfo], shared: list[type[BaseModel]]) -> dict[str, FieldInfo]:
    listed = {(name, help_of(field)) for kind in shared for name, field in kind.model_fields.items()}
    return {name: field for name, field in fields.items() if (name, help_of(field)) not in listed}


def _prose(text: str) -> str:
    return " ".join(text.replace("``", "`").split())


def _operator_section(name: str) -> str:
    operator = getattr(operators, name)
    step = getattr(operator, "step_class", BaseModel)
    shared = {title: kind for title, kind in _SHARED.items() if issubclass(step, kind)}
    titles = [*shared, *(title for title, base in _BASES.items() if issubclass(operator, base))]
    links = ", ".join(f"[{title.lower()}](#{title.lower().replace(' ', '-')})" for title in titles)
    command = f"Command: `edgebench {COMMANDS[name]}`. " if name in COMMANDS else ""
    summary = textwrap.fill(_prose(operator.__doc__.partition(":param ")[0]), 120, break_on_hyphens=False)
    table = _table(_apart_from(fields_of(operator), list(shared.values())))
    return f"## {name}\n\n{summary}\n\n{table}\n\n{command}Further options: {links}."


def _shared_section(title: str, kind: type[BaseModel]) -> str:
    bases = [base for base in _SHARED.values() if base is not kind and issubclass(kind, base)]
    return f"## {title}\n\n{_table(_apart_from(kind.model_fields, bases))}"


def _base_section(title: str, base: type) -> str:
    rows = [f"| `{name}` | {_prose(text)} |" for name, text in parameter_texts(base).items()]
    return "\n".join([f"## {title}\n", "| Argument | Meaning |", "|---|---|", *rows])


def page() -> str:
    sections = [
        *map(_operator_section, dict.fromkeys([*COMMANDS, *operators.__all__])),
        *(_shared_section(title, kind) for title, kind in _SHARED.items()),
        *(_base_section(title, base) for title, base in _BASES.items()),
    ]
    return "\n".join([_INTRODUCTION, "\n\n".join(sections), ""])


def stub_of(operator: Any) -> str:
    base = next(kind for kind in operator.__mro__ if kind in _BASES.values())
    arguments = [
        f"{name}: {one.annotation}"
        + ("" if one.default is one.empty else f" = {_default(name, one.default)}")
        for name, one in inspect.signature(operator.__init__).parameters.items()
        if one.kind is one.KEYWORD_ONLY
    ]
    doc = textwrap.indent(f'"""{operator.__doc__}\n"""', "    ")
    init = f"    def __init__(self, *, {', '.join(arguments)}, **kwargs: Any) -> None: ..."
    return f"class {operator.__name__}({base.__name__}):\n{doc}\n\n{init}\n"


def _default(name: str, value: object) -> str:
    return "..." if name == "deferrable" else repr(value)  # that one comes from Airflow's configuration


def stub() -> str:
    names = sorted(operators.__all__)
    text = "\n".join(
        [_STUB_HEAD, f"__all__ = {names}\n", *(stub_of(getattr(operators, name)) for name in names)]
    )
    command = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(STUB)]
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True, cwd=REPO).stdout


if __name__ == "__main__":
    PAGE.write_text(page())
    STUB.write_text(stub())
