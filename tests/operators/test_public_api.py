"""Only two modules go past Airflow's public API, and a change there costs only their features."""

import ast
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from starlette.testclient import TestClient

import airflow_edge_provider
from airflow_edge_provider.errors import InputError
from airflow_edge_provider.hooks import connections, internals
from airflow_edge_provider.plugin import LazyPages

PACKAGE = Path(airflow_edge_provider.__file__).parent
PUBLIC = {
    "airflow.plugins_manager",
    "airflow.providers.ssh.hooks.ssh",
    "airflow.sdk",
    "airflow.sdk.exceptions",
    "airflow.sdk.log",
    "airflow.sdk.observability",
    "airflow.sdk.timezone",
    "airflow.sdk.types",
    "airflow.triggers.base",
}


def airflow_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = (
                [node.module or ""] if isinstance(node, ast.ImportFrom) else [one.name for one in node.names]
            )
            yield from (name for name in names if name.split(".")[0] == "airflow")


def test_only_two_modules_import_what_is_private():
    found = [path for path in sorted(PACKAGE.rglob("*.py")) if set(airflow_imports(path)) - PUBLIC]
    assert found == [PACKAGE / "hooks" / "internals.py", PACKAGE / "plugin" / "internals.py"]


def test_no_operator_overrides_a_private_method():
    from airflow.sdk import BaseOperator

    from tests.operators.test_contract import ALL

    ours = {kind for operator in ALL for kind in operator.__mro__} - set(BaseOperator.__mro__)
    methods = {name for kind in ours for name, member in vars(kind).items() if callable(member)}
    assert [
        name for name in methods if name[0] == "_" and name[1] != "_" and hasattr(BaseOperator, name)
    ] == []


def test_without_the_database_the_environments_connections_still_work(monkeypatch, caplog):
    monkeypatch.setenv("AIRFLOW_CONN_PI", "ssh://me@127.0.0.1")
    monkeypatch.setitem(sys.modules, "airflow.models", None)
    assert [found.conn_id for found in connections.list_connections("ssh")] == ["pi"]
    with pytest.raises(InputError, match="no connection 'other'"):
        connections.get_connection("other", "ssh")
    assert "commands cannot read the connections in its database" in caplog.text


def test_without_the_secrets_backends_none_is_asked(monkeypatch):
    assert internals.secrets_backends()
    monkeypatch.setitem(sys.modules, "airflow.sdk.execution_time.supervisor", None)
    assert internals.secrets_backends() == []


def served_task_api_versions(before):
    script = f"""
from airflow.api_fastapi.execution_api.routes import execution_api_router
from airflow.sdk.execution_time.supervisor import in_process_api_server
from airflow_edge_provider.hooks import internals
{before}
internals.build_newest_task_api()
print("versions:", len(in_process_api_server().app.versions.versions))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return int(done.stdout.rpartition("versions:")[2])


def test_only_the_newest_task_api_is_built_unless_that_fails():
    assert served_task_api_versions("") == 1
    # As if Cadwyn had another mark for the routes that only older versions have.
    assert served_task_api_versions("internals._OLD_ROUTE_TAG = 'another'") > 1


def test_where_airflow_does_not_say_what_a_task_is_mapped_over_every_upstream_task_is_checked():
    assert internals.mapped_over(SimpleNamespace(upstream_task_ids={"export"})) == ["export"]


def test_without_airflows_access_control_the_pages_are_closed(monkeypatch):
    monkeypatch.delitem(sys.modules, "airflow_edge_provider.plugin.internals", raising=False)
    monkeypatch.setitem(sys.modules, "airflow.api_fastapi.app", None)
    response = TestClient(LazyPages()).get("/")
    assert response.status_code == 503 and "Upgrade airflow-edge-provider" in response.text
