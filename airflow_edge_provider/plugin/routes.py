"""Each page as HTML or, with ``format=json``, as data; and the downloads. Nothing here changes a record."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, FastAPI, Query, Request
from fastapi.responses import FileResponse, HTMLResponse, JSONResponse, Response
from starlette.background import BackgroundTask

from airflow_edge_provider.errors import EdgebenchError, InputError
from airflow_edge_provider.records import Night, Record, Value
from airflow_edge_provider.report import night_view, pages, record_views
from airflow_edge_provider.report.links import ServerLinks
from airflow_edge_provider.report.reader import NotFoundError, Reader
from airflow_edge_provider.store.files import key_of

_HEADERS = {"Cache-Control": "private, no-cache", "X-Content-Type-Options": "nosniff"}
# A stored file is the user's or a device's own, so it must never run as part of Airflow's site.
_FILE_HEADERS = _HEADERS | {"Content-Security-Policy": "sandbox; default-src 'none'"}

router = APIRouter()


def _open_reader() -> Reader:
    raise NotImplementedError("create_app puts the caller's function in its place")


Reading = Annotated[Reader, Depends(_open_reader)]


def _links(request: Request) -> ServerLinks:
    return ServerLinks(request.scope.get("root_path", ""), request.query_params.get("dag_id") or None)


def _wants_json(request: Request) -> bool:
    return request.query_params.get("format") == "json"


def _page(request: Request, name: str, view: Value, **more: Any) -> Response:
    if _wants_json(request):
        return Response(view.model_dump_json(), media_type="application/json", headers=_HEADERS)
    return HTMLResponse(pages.render_page(name, _links(request), view=view, **more), headers=_HEADERS)


@router.get("/")
def latest(
    request: Request, reader: Reading, project: str = "", dag_id: str = "", run_id: str = ""
) -> Response:
    if run_id:
        head = night_view.night_of_run(reader, dag_id or None, run_id)
    else:
        head = next(
            (each.latest for each in night_view.fleets(reader, project or None, dag_id or None)), None
        )
    if head:
        return record(request, reader, head.id)
    notice = "This run has no night" if run_id else "There is no night yet"
    if _wants_json(request):
        raise NotFoundError(notice.lower(), "a fleet DAG makes one, and so does a FleetReportOperator")
    filters = record_views.Filters(project=project or None, dag_id=dag_id or None)
    return _page(request, "runs", record_views.runs_view(reader, filters), notice=notice)


@router.get("/runs")
def runs(request: Request, reader: Reading) -> Response:
    query = request.query_params  # a form sends its empty fields too
    given = {name: value for name, value in query.items() if value}
    filters = record_views.Filters.model_validate(given | {"tag": list(filter(None, query.getlist("tag")))})
    return _page(request, "runs", record_views.runs_view(reader, filters), notice=None)


@router.get("/records/{record_id}")
def record(request: Request, reader: Reading, record_id: str) -> Response:
    found = reader.get(record_id, Record)
    if isinstance(found, Night):
        return _page(request, "night", night_view.night_view(reader, found, _links(request).dag_id))
    return _page(request, "record", record_views.record_view(reader, found))


@router.get("/records/{record_id}/cell")
def cell(
    request: Request, reader: Reading, record_id: str, model: str, device: str, variant: str
) -> Response:
    night = reader.get(record_id, Night)
    cells = [each for each in night.cells if each.key == (model, device, variant)]
    if not cells:
        raise NotFoundError(f"{night.id} has no cell {model} {variant} on {device}", "choose another night")
    return _page(request, "cell", record_views.cell_views(reader, night, cells)[0], night=night)


@router.get("/records/{record_id}/report.{suffix}")
def report(reader: Reading, record_id: str, suffix: Literal["html", "md", "csv", "json"]) -> Response:
    night = reader.get(record_id, Night)
    return Response(
        pages.render_as(reader.store_of(night.project), night, suffix),
        media_type="application/octet-stream",
        headers=_FILE_HEADERS | {"Content-Disposition": f'attachment; filename="{night.id}.{suffix}"'},
    )


@router.get("/records/{record_id}/file")
def file(reader: Reading, record_id: str, role: str, part: Annotated[int, Query(ge=0)] = 0) -> Response:
    """A file is reached only through a record that names it, never by its hash or path."""
    found = reader.get(record_id, Record)
    store, blob = reader.store_of(found.project), found.files.get(role)
    if blob is None or part >= len(blob.parts) or store.backend.size(key_of(blob, blob.parts[part])) is None:
        raise NotFoundError(f"the store has no such file of {found.id}", "the record's page lists its files")
    name = PurePosixPath(blob.parts[part].name).name
    is_log = name.endswith(".log")
    folder = tempfile.mkdtemp(prefix="edgebench-")
    try:
        path = store.backend.localize(key_of(blob, blob.parts[part]), Path(folder) / name)
    except EdgebenchError:
        shutil.rmtree(folder)
        raise
    return FileResponse(
        path,
        filename=name,
        media_type="text/plain" if is_log else "application/octet-stream",
        content_disposition_type="inline" if is_log else "attachment",
        headers=_FILE_HEADERS,
        background=BackgroundTask(shutil.rmtree, folder),
    )


def _problem(request: Request, error: Exception) -> Response:
    assert isinstance(error, EdgebenchError)
    status = 404 if isinstance(error, NotFoundError) else 400 if isinstance(error, InputError) else 503
    if _wants_json(request):
        return JSONResponse({"cause": error.cause, "remedy": error.remedy}, status, _HEADERS)
    return HTMLResponse(pages.render_page("problem", _links(request), error=error), status, _HEADERS)


def create_app(open_reader: Callable[..., Reader]) -> FastAPI:
    """``open_reader`` is a dependency, which refuses a stranger. Every route runs it, used or not."""
    app = FastAPI(openapi_url=None, dependencies=[Depends(_open_reader)])
    app.dependency_overrides[_open_reader] = open_reader
    app.add_exception_handler(EdgebenchError, _problem)
    app.include_router(router)
    return app
