"""The public surface as lines of text. ``release-1/surface.txt`` is what the first release printed."""

import inspect
import sys
from pathlib import Path

import typer

from airflow_edge_provider import fleet, history, hooks, operators
from airflow_edge_provider.cli.main import app
from airflow_edge_provider.plugin.routes import router

FLEET = Path(__file__).with_name("release-1") / "every_key.yaml"


def arguments(owner, function):
    for index, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind is not parameter.VAR_KEYWORD and name != "self":
            position = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {index}"
            yield f"{owner} takes {name}{position}" + (
                ", required" if parameter.default is parameter.empty else ""
            )


def ours(kind):
    return [base for base in kind.__mro__ if base.__module__.startswith("airflow_edge_provider.")]


def python_names():
    for name in operators.__all__:
        kind = getattr(operators, name)
        yield f"{name} is in {kind.__module__}"
        yield from (f"{name} renders {field}" for field in kind.template_fields)
        for base in ours(kind):
            if "__init__" in vars(base):
                yield from arguments(name, base.__init__)
    for kind in (history.History, fleet.FleetTaskGroup, *(getattr(hooks, name) for name in hooks.__all__)):
        for name, member in vars(kind).items():
            if inspect.isfunction(member) and (name == "__init__" or not name.startswith("_")):
                yield f"{kind.__name__}.{name}"
                yield from arguments(f"{kind.__name__}.{name}", member)
    yield from arguments("fleet_dag", fleet.fleet_dag)


def flags(command, path):
    yield path
    for parameter in command.params:
        if parameter.param_type_name == "option":
            yield from (f"{path} {flag}" for flag in [*parameter.opts, *parameter.secondary_opts])
    for name in list(getattr(command, "commands", {})):
        yield from flags(command.resolve_command(typer.Context(command), [name])[1], f"{path} {name}")


def surface():
    routes = (f"route {route.path}" for route in router.routes)
    tasks = (f"task {task_id}" for task_id in fleet.fleet_dag(FLEET).task_ids)
    return sorted({*python_names(), *flags(typer.main.get_command(app), "edgebench"), *routes, *tasks})


if __name__ == "__main__":
    Path(sys.argv[1]).write_text("\n".join(surface()) + "\n")
