"""XComs of the tasks' current tries.

Airflow deletes a cleared task's XComs only when the task starts again. One that ends without starting,
as after a failure upstream, still shows what its earlier try pushed. Only its state tells the two apart.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow.sdk import Context

RESULT_KEY = "return_value"
UNMAPPED = -1
_STARTED = ("success", "running", "deferred")


class CurrentXComs:
    """Stands in for the context's ``ti``. Its ``xcom_pull`` finds nothing where an earlier try pushed."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._instance: Any = context["ti"]
        self._states: dict[str, dict[int, str | None]] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._instance, name)

    def load_states(self, task_ids: Collection[str]) -> None:
        """One request, for one task or for all of the DAG's."""
        run_id, only = self._context["run_id"], list(task_ids) if len(task_ids) == 1 else None
        runs = self._instance.get_task_states(dag_id=self._instance.dag_id, task_ids=only, run_ids=[run_id])
        self._states |= {task_id: {} for task_id in task_ids}
        for key, state in runs.get(run_id, {}).items():
            task_id, _, index = (key, "", str(UNMAPPED)) if key in task_ids else key.rpartition("_")
            if task_id in task_ids:
                self._states[task_id][int(index)] = state

    def states(self, task_id: str) -> dict[int, str | None]:
        """By map index."""
        if task_id not in self._states:
            self.load_states([task_id])
        return self._states[task_id]

    def state(self, task_id: str, index: int = UNMAPPED) -> str | None:
        return self.states(task_id).get(index)

    def is_current(self, task_id: str, index: int = UNMAPPED) -> bool:
        state = self.state(task_id, index)
        # A task that failed by itself has no result. With one, it was marked failed or never started.
        return state in _STARTED or (state == "failed" and self.stored_result(task_id, index) is None)

    def stored_result(self, task_id: str, index: int) -> Any:
        """Of whichever try pushed it."""
        return self._instance.xcom_pull(task_ids=task_id, key=RESULT_KEY, map_indexes=index)

    def pull(self, task_id: str, key: str = RESULT_KEY, index: int = UNMAPPED) -> Any:
        return self.xcom_pull(task_id, key=key, map_indexes=index)

    def xcom_pull(self, task_ids: str | Iterable[str] | None = None, *args: Any, **options: Any) -> Any:
        if task_ids is None or args or self._of_another_run(options):
            return self._instance.xcom_pull(task_ids, *args, **options)
        tasks = [task_ids] if isinstance(task_ids, str) else list(task_ids)
        wanted = [(task_id, index) for task_id in tasks for index in self._indexes(task_id, options)]
        stale = {instance for instance in wanted if not self.is_current(*instance)}
        if not stale:
            return self._instance.xcom_pull(
                task_ids=task_ids if isinstance(task_ids, str) else tasks, **options
            )
        values = [
            options.get("default")
            if (task_id, index) in stale
            else self._instance.xcom_pull(task_ids=task_id, **options | {"map_indexes": index})
            for task_id, index in wanted
        ]
        is_single = isinstance(task_ids, str) and not isinstance(options.get("map_indexes"), Iterable)
        return values[0] if is_single and len(values) == 1 else values

    def _of_another_run(self, options: Mapping[str, object]) -> bool:
        return bool(
            options.get("include_prior_dates")
            or options.get("dag_id") not in (None, self._instance.dag_id)
            or options.get("run_id") not in (None, self._context["run_id"])
        )

    def _indexes(self, task_id: str, options: Mapping[str, object]) -> Iterable[int]:
        asked = options.get("map_indexes", ...)
        if asked is None or isinstance(asked, int):
            return [UNMAPPED if asked is None else asked]
        return asked if isinstance(asked, Iterable) else sorted(self.states(task_id))


def with_current_xcoms(context: Context) -> Context:
    """The context for templates and for tasks' outputs, which both read XComs through ``ti``."""
    if "ti" not in context or isinstance(context["ti"], CurrentXComs):
        return context
    current: Any = CurrentXComs(context)
    return {**context, "ti": current, "task_instance": current}
