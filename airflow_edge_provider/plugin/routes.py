"""Each page as HTML or, with ``format=json``, as data; and the downloads. Nothing here changes a record."""

from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, FastAPI, Query, Request
from fastapi.exception_handlers import http_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse, Response
from starlette.exceptions import HTTPException

from airflow_edge_provider.errors import EdgebenchError, InputError
from airflow_edge_provider.operators.links import login_url
from airflow_edge_provider.plugin.downloads import FILE_HEADERS, HEADERS, download
from airflow_edge_provider.records import Night, Record, Value
from airflow_edge_provider.report import night_view, pages, record_views
from airflow_edge_provider.report.links import ServerLinks
from airflow_edge_provider.report.reader import NightHead, NotFoundError, Reader
from airflow_edge_provider.report.run_state import FindRun, RunState, no_runs
from airflow_edge_provider.report.runs_view import Filters, runs_view

_CUT_SHORT = "if you copied the link, check that you have all of it"

router = APIRouter()


def _open_reader() -> Reader:
    raise NotImplementedError("create_app puts the caller's function in its place")


Reading = Annotated[Reader, Depends(_open_reader)]


def _run_finder(request: Request, reader: Reading) -> FindRun:
    """Lasts for one page, and knows only the runs of DAGs that its user may read."""

    @cache
    def find(dag_id: str, run_id: str | None) -> RunState | None:
        return request.app.state.run_state(dag_id, run_id) if dag_id and reader.may_read(dag_id) else None

    return find


RunFinder = Annotated[FindRun, Depends(_run_finder)]


def _links(request: Request) -> ServerLinks:
    return ServerLinks(request.scope.get("root_path", ""), request.query_params.get("dag_id") or None)


def _wants_json(request: Request) -> bool:
    return request.query_params.get("format") == "json"


def _page(request: Request, name: str, view: Value, **more: Any) -> Response:
    if _wants_json(request):
        return Response(view.model_dump_json(), media_type="application/json", headers=HEADERS)
    return HTMLResponse(pages.render_page(name, _links(request), view=view, **more), headers=HEADERS)


def _night_page(
    request: Request, reader: Reader, find_run: FindRun, night: Night, run: RunState | None = None
) -> Response:
    view = night_view.night_view(reader, night, find_run, _links(request).dag_id, run)
    return _page(request, "night", view, fleet=night.id)


@router.get("/")
def latest(
    request: Request,
    reader: Reading,
    find_run: RunFinder,
    project: str = "",
    dag_id: str = "",
    run_id: str = "",
    task_id: str = "",
    fleet: str = "",
) -> Response:
    """A run's night, by default the newest run's. Failing that, the run's state and its own records."""
    if project:
        reader.check_project(project)
    last = None
    if run_id:
        run = find_run(dag_id, run_id)
    else:
        last = night_view.latest_night(reader, find_run, project or None, dag_id or None, fleet or None)
        dag_id, run_id, run = _newest_run(find_run, dag_id, last)
    own = night_view.night_of_run(reader, dag_id or None, run_id, run) if run_id else last
    is_current = run is None or bool(own and run.ended_with(own))
    if last and run and run.made(last):
        own = last  # of the run's fleets, the one that was asked for
    if _wants_json(request):
        return _night_page(request, reader, find_run, _night_as_data(reader, own, last, run, run_id), run)
    if own and is_current:
        return _night_page(request, reader, find_run, reader.get(own.id, Night), run)
    filters = Filters(project=project, dag_id=dag_id, run_id=run_id, task_id=task_id)
    view = runs_view(reader, filters, find_run, run.created_at if run else None)
    fleets = night_view.fleets(reader, None, _links(request).dag_id, find_run) if last else []
    return _page(request, "no_night", view, run=run, night=own, last=last, fleets=fleets)


def _newest_run(find_run: FindRun, dag_id: str, last: NightHead | None) -> tuple[str, str, RunState | None]:
    """The DAG's id, the run's id and its state. Unless a DAG is asked for, it is that of the last night."""
    dag_id = dag_id or (last and last.dag_id) or ""
    run = find_run(dag_id, None)
    return dag_id, run.run_id if run else "", run


def _night_as_data(
    reader: Reader, own: NightHead | None, last: NightHead | None, run: RunState | None, run_id: str
) -> Night:
    """The last night stands in for the newest run's only while that run is under way."""
    if head := own or (last if run and run.state in ("queued", "running") else None):
        return reader.get(head.id, Night)
    if reader.problems:
        raise EdgebenchError(reader.problems[0], "let the API server read that store")
    if run and run.state == "failed":
        raise NotFoundError(f"the run {run_id} failed, and has no night", "see its tasks in Airflow")
    cause = f"the run {run_id} has no night" if run_id else "there is no night yet"
    raise NotFoundError(cause, "a fleet DAG makes one, and so does a FleetReportOperator")


@router.get("/runs")
def runs(request: Request, reader: Reading, find_run: RunFinder, fleet: str = "") -> Response:
    query = request.query_params
    filters = Filters.model_validate({**query, "tag": query.getlist("tag")})
    return _page(request, "runs", runs_view(reader, filters, find_run), fleet=fleet or None)


@router.get("/records/{record_id}")
def record(request: Request, reader: Reading, find_run: RunFinder, record_id: str) -> Response:
    found = reader.get(record_id, Record)
    if isinstance(found, Night):
        return _night_page(request, reader, find_run, found)
    view = record_views.record_view(reader, found, find_run)
    return _page(request, "record", view, fleet=view.night_id or found.id)


@router.get("/records/{record_id}/cell")
def cell(
    request: Request,
    reader: Reading,
    find_run: RunFinder,
    record_id: str,
    model: str,
    device: str,
    variant: str,
) -> Response:
    night = reader.get(record_id, Night)
    cells = [cell for cell in night.cells if cell.key == (model, device, variant)]
    if not cells:
        cause = f"{night.id} has no cell {model} {variant} on {device}"
        raise NotFoundError(cause, f"choose another night, or {_CUT_SHORT}")
    view = record_views.cell_views(reader, night, cells, find_run)[0]
    return _page(request, "cell", view, night=night, fleet=night.id)


@router.get("/records/{record_id}/report.{suffix}")
def report(reader: Reading, record_id: str, suffix: Literal["html", "md", "csv", "json", "xml"]) -> Response:
    night = reader.get(record_id, Night)
    return Response(
        pages.render_as(reader.store_of(night), night, "junit" if suffix == "xml" else suffix),
        media_type="application/octet-stream",
        headers=FILE_HEADERS | {"Content-Disposition": f'attachment; filename="{night.id}.{suffix}"'},
    )


@router.get("/records/{record_id}/file")
def file(
    reader: Reading,
    record_id: str,
    role: str,
    part: Annotated[int, Query(ge=0)] = 0,
    archive: Literal["zip", "auto"] | None = None,
    variant: str | None = None,
) -> Response:
    """A file is reached only through a record that names it, never by its hash or path."""
    found = reader.get(record_id, Record)
    return download(reader.store_of(found), found, role, part=part, archive=archive, variant=variant)


def _problem(request: Request, error: EdgebenchError) -> Response:
    status = 404 if isinstance(error, NotFoundError) else 400 if isinstance(error, InputError) else 503
    if _wants_json(request):
        return JSONResponse({"cause": error.cause, "remedy": error.remedy}, status, HEADERS)
    return HTMLResponse(pages.render_page("problem", _links(request), error=error), status, HEADERS)


def _incomplete_address(request: Request, error: RequestValidationError) -> Response:
    names = " and ".join(str(problem["loc"][-1]) for problem in error.errors())
    return _problem(request, InputError(f"the address has no valid {names}", _CUT_SHORT))


async def _refusal(request: Request, error: HTTPException) -> Response:
    if error.status_code == 404:
        return _problem(request, NotFoundError("there is no page at this address", _CUT_SHORT))
    in_browser = "text/html" in request.headers.get("accept", "") and "authorization" not in request.headers
    if error.status_code in (401, 403) and in_browser:
        address = f"{request.url.path}?{request.url.query}".removesuffix("?")
        return RedirectResponse(login_url(address), headers=HEADERS)
    return await http_exception_handler(request, error)


def create_app(
    open_reader: Callable[..., Reader],
    run_state: FindRun = no_runs,
) -> FastAPI:
    """``open_reader`` is a dependency, which refuses a stranger. Every route runs it, used or not."""
    app = FastAPI(openapi_url=None, dependencies=[Depends(_open_reader)])
    app.dependency_overrides[_open_reader] = open_reader
    app.state.run_state = run_state
    app.exception_handler(EdgebenchError)(_problem)
    app.exception_handler(RequestValidationError)(_incomplete_address)
    app.exception_handler(HTTPException)(_refusal)
    app.include_router(router)
    return app
