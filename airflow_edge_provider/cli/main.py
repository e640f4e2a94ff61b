"""The list of commands, and how they end. A command's module loads only when it is run."""

from __future__ import annotations

import copy
import gc
import os
import pkgutil
import signal
import sys
from typing import Annotated, Any, ClassVar

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from airflow_edge_provider import IN_COMMAND_VARIABLE, __version__
from airflow_edge_provider.errors import EdgebenchError, InputError
from airflow_edge_provider.runtimes import catalog

# Name -> (its function or its step, in this package; one line of help).
_COMMANDS = {
    "demo": ("cli.nights:demo", "Run two example nights on this machine, through Airflow."),
    "run": ("cli.nights:run", "Run one night of a fleet file, through Airflow on SQLite."),
    "init": ("cli.settings:init", "Save the store and project that commands use by default."),
    "show": ("cli.records:show", "Show the settings in force, or one record."),
    "doctor": ("cli.doctor.command:doctor", "Say what a device has and lacks, and try it."),
    "list-devices": ("cli.devices:list_devices", "List the known devices, or those of a device cloud."),
    "inspect": ("cli.inspect:inspect", "Show an ONNX model's inputs, outputs and operators."),
    "export": ("steps.export.step:ExportStep", "Export a model to ONNX, and check the result."),
    "optimize": ("steps.optimize:OptimizeStep", "Optimize an ONNX graph, and check the result."),
    "quantize": (
        "steps.quantize.step:QuantizeStep",
        "Quantize an ONNX model to INT8, and check its accuracy.",
    ),
    "profile": ("steps.measure.profile:ProfileStep", "Measure a model on a device or a phone."),
    "invoke": ("steps.measure.invoke:InvokeStep", "Run a model on a device and fetch its outputs."),
    "compare": ("steps.measure.profile:CompareStep", "Say whether a candidate is slower than a baseline."),
    "bisect": ("cli.questions:bisect", "Find the first model that is slower or less accurate."),
    "get": ("cli.questions:get", "Write a model to a folder, with a manifest."),
    "sweep": ("steps.measure.sweep:SweepStep", "Measure a model under several settings, and find the best."),
    "promote": ("cli.baselines:promote", "Make an artifact the baseline of its cells."),
    "report": ("cli.report:report", "Write a night as HTML, Markdown, CSV, JSON or JUnit XML."),
    "log": ("cli.records:log", "List records, newest first."),
    "tag": ("cli.records:tag", "Set or remove a record's tags."),
    "gc": ("cli.gc:gc", "Prune old records and files from the store."),
}


class NoRepeats(TyperCommand):
    """A flag that takes one value is refused when it is given two, since the first would be dropped."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        single = [
            param
            for param in self.params
            if isinstance(param, TyperOption) and not (param.multiple or param.is_flag or param.count)
        ]
        # A first pass in which these flags keep every value.
        parser = self.make_parser(ctx)
        for param in map(copy.copy, single):
            param.multiple = True
            param.add_to_parser(parser, ctx)
        given, _, _ = parser.parse_args(list(args))
        for param in single:
            if len(values := dict.fromkeys(given.get(param.name or "", []))) > 1:
                flag = max(param.opts, key=len)
                raise InputError(
                    f"{flag} takes one value, but was given {' and '.join(map(repr, values))}",
                    f"give {flag} once; run the command again for another value",
                )
        return super().parse_args(ctx, args)


class _LazyGroup(TyperGroup):
    table: ClassVar[dict[str, tuple[str, str]]] = {
        name: (f"airflow_edge_provider.{target}", text) for name, (target, text) in _COMMANDS.items()
    }

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        # Placeholders serve the list in --help and the suggestions for a misspelt name.
        placeholders = {name: TyperCommand(name, help=text) for name, (_, text) in self.table.items()}
        self.commands = {**placeholders, **self.commands}

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] in self.table:
            self.commands[args[0]] = _load(args[0], self.table[args[0]][0])
        return super().resolve_command(ctx, args)


class _CompileGroup(_LazyGroup):
    table: ClassVar[dict[str, tuple[str, str]]] = {
        name: (build.step, build.compile_help)
        for name, build in catalog.builds().items()
        if build.compile_help
    }


def _load(name: str, target: str) -> Any:
    function = pkgutil.resolve_name(target)
    if isinstance(function, type):
        from airflow_edge_provider.cli.steps import command_for

        function = command_for(function)
    single = typer.Typer(add_completion=False, rich_markup_mode=None)
    single.command(name, cls=NoRepeats)(function)
    return typer.main.get_command(single)


app = typer.Typer(
    cls=_LazyGroup,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(
    typer.Typer(cls=_CompileGroup, no_args_is_help=True),
    name="compile",
    help="Compile for TensorRT, TFLite or GenAI.",
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Export, quantize, compile, profile and invoke ML models on edge devices.

    Exit codes: 0 done, 1 the job or a gate failed, 2 bad input.
    """


def main() -> None:
    # So that a closed terminal or a `kill` cancels the job too, unless nohup asked otherwise.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    os.environ[IN_COMMAND_VARIABLE] = "1"
    sys.path.append(os.getcwd())  # for package.module:function
    # Imports make many objects and no garbage. Walking them, on the way and at exit, slows every command.
    gc.set_threshold(25_000)
    try:
        app(prog_name="edgebench")
    except EdgebenchError as error:
        from airflow_edge_provider.cli.output import print_error

        print_error(error)
        sys.exit(error.exit_code)
    finally:
        gc.freeze()
