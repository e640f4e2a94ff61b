"""What every operator shares: the store, labels, deferral, reattachment, cancellation and XCom."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, ClassVar

from airflow.sdk import BaseOperator, conf
from airflow.sdk.exceptions import AirflowException, AirflowFailException

from airflow_edge_provider import errors
from airflow_edge_provider.errors import DeviceOfflineError, EdgebenchError, InputError
from airflow_edge_provider.operators.links import ResultLink

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_edge_provider.hooks.devices import Address
    from airflow_edge_provider.records import Failure, Value
    from airflow_edge_provider.steps.base import Step
    from airflow_edge_provider.steps.runner import Runner
    from airflow_edge_provider.steps.workspace import Labels
    from airflow_edge_provider.store import Store

DEFAULT_DEFERRABLE = conf.getboolean("operators", "default_deferrable", fallback=False)


class StepOperator(BaseOperator):
    """Runs one step on the worker. A subclass assigns the step's options as attributes of the same names.

    :param project: The project in the store. Default: ``[edgebench] project``.
    :param store: A folder or object-store URL. Default: ``[edgebench] store``.
    :param store_conn_id: The connection with the store's credentials. Default: ``[edgebench] store_conn_id``.
    :param name: A name for the record.
    :param tags: Keys and values to find the record by.
    :param timeout_s: The job's deadline, counted from when it has the device to itself.
    """

    template_fields: Sequence[str] = ("project", "store", "store_conn_id", "name", "tags")
    ui_color = "#d7ecf7"
    operator_extra_links = (ResultLink(),)
    outcome: Value | None = None  # the result or the failure, for that link

    # A Step subclass, or its name as "module:Class" under steps/, which keeps it out of DAG parsing.
    step_class: ClassVar[type[Step] | str]

    def __init__(
        self,
        *,
        project: str | None = None,
        store: str | None = None,
        store_conn_id: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        timeout_s: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.project = project
        self.store = store
        self.store_conn_id = store_conn_id
        self.name = name
        self.tags = tags
        self.timeout_s = timeout_s

    @classmethod
    def get_step_class(cls) -> type[Step]:
        if not isinstance(cls.step_class, str):
            return cls.step_class
        from airflow_edge_provider.steps.builds import step_class

        return step_class(cls.step_class)

    def build_step(self, context: Context) -> Step:
        """An argument left at ``None`` takes the step's default."""
        kind = self.get_step_class()
        given = {name: getattr(self, name) for name in kind.model_fields}
        required = {name for name, field in kind.model_fields.items() if field.is_required()}
        return kind.of(
            **{name: value for name, value in given.items() if value is not None or name in required}
        )

    def address(self) -> Address:
        return "local"

    def finish(self, context: Context, record: Value) -> None:
        """Called with the step's record, before it goes to XCom."""

    def open_store(self) -> Store:
        from airflow_edge_provider.hooks.store import get_store

        return get_store(self.store, self.project, self.store_conn_id)

    def execute(self, context: Context) -> dict[str, Any]:
        return self._proceed(context)

    def execute_complete(self, context: Context, event: dict[str, Any]) -> dict[str, Any]:
        return self._proceed(context, event)

    def resume_execution(self, next_method: str, next_kwargs: dict[str, Any] | None, context: Context) -> Any:
        # A trigger that timed out or crashed calls no on_kill, so this is the only chance to stop its job.
        if next_method == "__fail__":
            with self._open_runner(context) as runner:
                timed_out = (next_kwargs or {}).get("error") == "Trigger timeout"
                if timed_out or not runner.leaves_job(DeviceOfflineError("its trigger failed")):
                    runner.abandon()
        return super().resume_execution(next_method, next_kwargs, context)

    def on_kill(self) -> None:
        if runner := getattr(self, "_runner", None):
            runner.stop()

    def _proceed(self, context: Context, event: dict[str, Any] | None = None) -> dict[str, Any]:
        from airflow_edge_provider.steps.runner import Waiting

        with self._open_runner(context) as runner:
            if problem := (event or {}).get("problem"):
                error = getattr(errors, problem["kind"], EdgebenchError)(problem["cause"], problem["remedy"])
                if not runner.leaves_job(error):
                    runner.abandon()
                raise error
            result = runner.run(
                defer=getattr(self, "deferrable", False),
                log_offset=(event or {}).get("log_offset", 0),
                resumed=event is not None,
            )
            if not isinstance(result, Waiting):
                for warning in getattr(result, "warnings", []):
                    self.log.warning("%s", warning)
                self.outcome = result
                self.finish(context, result)
                return result.to_dict()
        from airflow_edge_provider.triggers.job import JobTrigger

        trigger = JobTrigger(address=self.address(), job_id=result.job_id, log_offset=result.log_offset)
        return self.defer(trigger=trigger, method_name="execute_complete")

    def _labels(self, context: Context) -> Labels:
        from airflow_edge_provider.steps.workspace import Labels

        if not isinstance(self.tags or {}, Mapping):
            raise InputError(f"tags is {self.tags!r}", 'give a dict, such as {"branch": "main"}')
        return Labels(
            name=None if self.name is None else str(self.name),
            tags={str(key): str(value) for key, value in (self.tags or {}).items()},
            dag_id=self.dag_id,
            run_id=context.get("run_id"),
            task_id=self.task_id,
        )

    @contextmanager
    def _open_runner(self, context: Context) -> Iterator[Runner]:
        """A runner, whose expected failures go to XCom and then end the task."""
        from airflow_edge_provider.hooks.devices import get_device
        from airflow_edge_provider.operators.journal import journal_for
        from airflow_edge_provider.records import new_id
        from airflow_edge_provider.steps.failures import failure_of
        from airflow_edge_provider.steps.runner import Limits, open_runner

        try:
            step, device = self.build_step(context), get_device(self.address())
            limits = Limits(self.timeout_s, getattr(self, "lock_timeout_s", None), self._expires_at(context))
            journal = journal_for(context) if step.uses_device else None
            with open_runner(
                step, self.open_store(), device, self._labels(context), limits, journal
            ) as runner:
                self._runner: Runner | None = runner
                try:
                    yield runner
                except EdgebenchError as error:
                    self.outcome = failure = runner.record_failure(error)
                    raise self.fail(context, failure, retry=runner.may_retry(error)) from None
                finally:
                    self._runner = None
        except EdgebenchError as error:
            stamp = {"id": new_id("failure"), "created_at": datetime.now(UTC), "project": self.project or ""}
            stamp |= {"dag_id": self.dag_id, "run_id": context.get("run_id"), "task_id": self.task_id}
            raise self.fail(context, failure_of(error, stamp, None), retry=error.retry) from None

    def _expires_at(self, context: Context) -> float | None:
        if not self.execution_timeout:
            return None
        started = getattr(context.get("ti"), "start_date", None) or datetime.now(UTC)
        return (started + self.execution_timeout).timestamp()

    @staticmethod
    def fail(context: Context, failure: Failure, *, retry: bool) -> Exception:
        """Push the failure to XCom, and return what to raise."""
        if task_instance := context.get("ti"):
            task_instance.xcom_push(key="failure", value=failure.to_dict())
        message = str(EdgebenchError(failure.cause, failure.remedy))
        return AirflowException(message) if retry else AirflowFailException(message)


class RemoteOperator(StepOperator):
    """A step whose job may run elsewhere.

    :param deferrable: Wait in the triggerer, holding no worker slot. ``local`` never defers.
    """

    def __init__(self, *, deferrable: bool = DEFAULT_DEFERRABLE, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.deferrable = deferrable


class DeviceOperator(RemoteOperator):
    """A step that runs on the worker or on an SSH device.

    :param device: ``"local"``, or the id of an Airflow ``ssh`` connection.
    :param lock_timeout_s: How long the job may wait for the device. Default: two hours.
    """

    template_fields: Sequence[str] = (*StepOperator.template_fields, "device")

    def __init__(self, *, device: str = "local", lock_timeout_s: float | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.device = device
        self.lock_timeout_s = lock_timeout_s

    def address(self) -> Address:
        return str(self.device)
