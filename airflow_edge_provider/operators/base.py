"""What every operator shares: the store, labels, deferral, reattachment, cancellation and XCom."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from airflow.sdk import BaseOperator, conf
from airflow.sdk.exceptions import AirflowException, AirflowFailException

from airflow_edge_provider import errors
from airflow_edge_provider.errors import DeviceOfflineError, EdgebenchError, GateError, InputError, StoreError
from airflow_edge_provider.operators.arguments import add_arguments
from airflow_edge_provider.operators.links import ResultLink
from airflow_edge_provider.operators.urls import (
    HidingPartial,
    has_hidden,
    hide,
    hide_arguments,
    mask_secrets,
    reveal,
)
from airflow_edge_provider.operators.xcoms import UNMAPPED, CurrentXComs, with_current_xcoms
from airflow_edge_provider.urls import redact
from airflow_edge_provider.validation import validated

if TYPE_CHECKING:
    from airflow.sdk import Context
    from jinja2 import Environment
    from pydantic import BaseModel, JsonValue

    from airflow_edge_provider.devices.address import Written
    from airflow_edge_provider.devices.base import Device
    from airflow_edge_provider.engine.runner import Journal, Runner
    from airflow_edge_provider.engine.step import Step
    from airflow_edge_provider.engine.workspace import Labels
    from airflow_edge_provider.operators.side_by_side import SideBySide
    from airflow_edge_provider.records import Failure, Value
    from airflow_edge_provider.store import Store
    from airflow_edge_provider.triggers.job import JobEvent

Options = TypeVar("Options", bound="BaseModel")

DEFAULT_DEFERRABLE = conf.getboolean("operators", "default_deferrable", fallback=False)


class StepOperator(BaseOperator):
    """Runs one step on the worker. A subclass gets an argument for each field of its ``step_class``.

    :param project: The project in the store. Default: ``[edgebench] project``.
    :param store: A folder or object-store URL. Default: ``[edgebench] store``.
    :param store_conn_id: The connection with the store's credentials. Default: ``[edgebench] store_conn_id``.
    :param name: A name for the record. An export's also names the model.
    :param tags: Keys and values to find the record by.
    :param commit: The model's commit. Default: its repository's, or else the version of the DAG's bundle.
    :param check: Keep the records apart from the project's history, to judge a change before it is merged.
    :param timeout_s: The job's deadline, counted from when it has the device to itself.
    """

    template_fields: Sequence[str] = ("project", "store", "store_conn_id", "name", "tags", "commit")
    ui_color = "#d7ecf7"
    operator_extra_links = (ResultLink(),)
    outcome: Value | None = None  # the result or the failure, for that link
    device_name: str | None = None  # a fleet sets it, to its own name for the task's device
    _has_started = False

    side_by_side: ClassVar[SideBySide | None] = None  # ``edgebench run`` sets it, as it has no triggerer
    step_class: ClassVar[type[Step]]
    options_class: ClassVar[type[BaseModel]]  # arguments that are not the step's, such as a phone's name

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if vars(cls).keys() & {"step_class", "options_class"}:
            add_arguments(cls, StepOperator)

    def __init__(
        self,
        *,
        project: str | None = None,
        store: str | None = None,
        store_conn_id: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        commit: str | None = None,
        check: bool = False,
        timeout_s: float | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs.setdefault("multiple_outputs", True)  # for task.output["uri"]
        super().__init__(**kwargs)
        self.project = project
        self.store = store
        self.store_conn_id = store_conn_id
        self.name = name
        self.tags = tags
        self.commit = commit
        self.check = check
        self.timeout_s = timeout_s

    def __setattr__(self, key: str, value: Any) -> None:
        if key in self.template_fields:
            if self._has_started:
                mask_secrets(value)
            else:
                value = hide(value)
        super().__setattr__(key, value)
        if key == "template_fields":  # a fleet adds to them, and Airflow then serializes those too
            for name in vars(self).keys() & value:
                setattr(self, name, getattr(self, name))

    @classmethod
    def partial(cls, **kwargs: Any) -> Any:  # type: ignore[override]
        return HidingPartial(super().partial(**hide_arguments(kwargs)))

    def _reveal_urls(self) -> None:
        if self._has_started:
            return
        self._has_started = True
        for name, argument in list(vars(self).items()):
            if not name.startswith("_") and has_hidden(argument):
                setattr(self, name, reveal(argument))

    def render_template_fields(self, context: Context, jinja_env: Environment | None = None) -> None:
        super().render_template_fields(with_current_xcoms(context), jinja_env)

    def render_template(self, content: Any, context: Context, *args: Any, **kwargs: Any) -> Any:
        """For a mapped task, Airflow calls only this, and not ``render_template_fields``."""
        self._reveal_urls()
        content = reveal(content) if has_hidden(content) else content
        return super().render_template(content, with_current_xcoms(context), *args, **kwargs)

    def parsed(self, kind: type[Options]) -> Options:
        """The arguments that are fields of this class. One left at ``None`` takes the field's default."""
        given = {
            name: value
            for name, field in kind.model_fields.items()
            if (value := getattr(self, name)) is not None or field.is_required()
        }
        return validated(kind, given)

    def build_step(self, context: Context) -> Step:
        return self.parsed(self.step_class)

    def address(self) -> Written:
        return "local"

    def finish(self, context: Context, record: Value) -> None:
        """Called with the step's record, before it goes to XCom."""

    def open_store(self) -> Store:
        from airflow_edge_provider.hooks.store import get_store

        return get_store(self.store, self.project, self.store_conn_id)

    def execute(self, context: Context) -> dict[str, JsonValue]:
        event = self.side_by_side.await_turn(self.task_id, self.address()) if self.side_by_side else None
        return self._proceed(context, event)

    def execute_complete(self, context: Context, event: JobEvent) -> dict[str, JsonValue]:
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

    def _proceed(self, context: Context, event: JobEvent | None) -> dict[str, JsonValue]:
        from airflow_edge_provider.engine.runner import Waiting

        with ExitStack() as opened:
            runner = opened.enter_context(self._open_runner(context))
            if event and (problem := event["problem"]):
                error = getattr(errors, problem["kind"], EdgebenchError)(problem["cause"], problem["remedy"])
                if not runner.leaves_job(error):
                    runner.abandon()
                raise error
            result = runner.run(
                defer=bool(self.side_by_side) or getattr(self, "deferrable", False),
                log_offset=event["log_offset"] if event else 0,
                resumed=event is not None,
            )
            if not isinstance(result, Waiting):
                for warning in getattr(result, "warnings", []):
                    self.log.warning("%s", warning)
                self.outcome = result
                self.finish(context, result)
                runner.step.enforce(result)
                return result.to_dict()
            if self.side_by_side:
                self.side_by_side.follow(self.task_id, self.address(), runner, opened.pop_all())
        from airflow_edge_provider.triggers.job import JobTrigger

        trigger = JobTrigger(address=self.address(), job_id=result.job_id, log_offset=result.log_offset)
        return self.defer(trigger=trigger, method_name="execute_complete")

    def _labels(self, context: Context) -> Labels:
        from airflow_edge_provider.engine.workspace import Labels

        if not isinstance(self.tags or {}, Mapping):
            raise InputError(f"tags is {self.tags!r}", 'give a dict, such as {"branch": "main"}')
        bundle = getattr(context.get("ti"), "bundle_instance", None)
        return Labels(
            name=None if self.name is None else str(self.name),
            tags={str(key): str(value) for key, value in (self.tags or {}).items()},
            dag_id=self.dag_id,
            run_id=context.get("run_id"),
            task_id=self.task_id,
            commit=str(self.commit) if self.commit else None,
            check=self.check,
            device_name=self.device_name,
            found_commit=getattr(bundle, "version", None),
        )

    @contextmanager
    def _open_runner(self, context: Context) -> Iterator[Runner]:
        """A runner, whose expected failures go to the store and to XCom, and then end the task."""
        from airflow_edge_provider.engine.runner import Limits, open_runner
        from airflow_edge_provider.operators.journal import TaskJournal

        self._reveal_urls()
        try:
            self._refuse_earlier_expansion(context)
            step = self.build_step(context)
            # An operator that is called outside a task has no state store, and no retry to serve.
            journal = TaskJournal(context) if step.uses_device and "task_state_store" in context else None
            device, store = self._connect(journal)
            limits = Limits(self.timeout_s, getattr(self, "lock_timeout_s", None), self._expires_at(context))
            with open_runner(step, store, device, self._labels(context), limits, journal) as runner:
                self._runner: Runner | None = runner
                try:
                    yield runner
                except EdgebenchError as error:
                    failure = self._keep(runner.record_failure(error), error)
                    raise self.fail(context, failure, retry=runner.may_retry(error)) from None
                finally:
                    self._runner = None
        except EdgebenchError as error:
            failure = self._keep(self._failure_without_runner(context, error), error)
            raise self.fail(context, failure, retry=error.retry) from None

    def _connect(self, journal: Journal | None) -> tuple[Device, Store]:
        from airflow_edge_provider.devices.address import open_device
        from airflow_edge_provider.hooks.connections import UnknownConnectionError, keep_trying

        def connect() -> tuple[Device, Store]:
            try:
                return open_device(self.address()), self.open_store()
            except UnknownConnectionError as error:
                raise error.as_outage() if journal and journal.load() else error from None

        return keep_trying(connect)

    def _refuse_earlier_expansion(self, context: Context) -> None:
        """Airflow resolves what a task is mapped over by itself, from whichever try pushed it."""
        from airflow_edge_provider.hooks.internals import mapped_over

        task = context["dag"].task_dict.get(self.task_id) if "dag" in context else None
        if not (task and (sources := mapped_over(task))):
            return
        xcoms, arguments = CurrentXComs(context), [getattr(self, name) for name in self.template_fields]
        for source in sources:
            for index, state in xcoms.states(source).items():
                stale = state != "success" and xcoms.stored_result(source, index)
                if stale and (index == UNMAPPED or stale in arguments):
                    raise InputError(
                        f"this task is mapped over an earlier try's output of {source}, "
                        f"whose state is now {state}",
                        f"make {source} succeed, then clear this task",
                    )

    def _failure_without_runner(self, context: Context, error: EdgebenchError) -> Failure:
        from airflow_edge_provider.engine.failures import failure_of
        from airflow_edge_provider.engine.workspace import Labels

        labels = Labels(
            dag_id=self.dag_id, run_id=context.get("run_id"), task_id=self.task_id, check=self.check
        )
        with suppress(InputError):  # the labels may be what is wrong
            labels = self._labels(context)
        return failure_of(error, labels.stamp("failure", self.project or ""), self.device_target())

    def device_target(self) -> str | None:
        """The device as it was given, without any secret; ``None`` where that names no device."""
        from airflow_edge_provider.devices.address import Address

        with suppress(InputError):
            address = Address.parse(self.address())
            if address.is_connection:
                address.check()  # it may be user:password@host, which redact does not take for a URL
            return redact(address.target)
        return None

    def model_name(self, store: Store) -> str | None:
        """For a failure, which has no artifact to take it from."""
        from airflow_edge_provider.engine.model_names import model_of

        return model_of(self, store)

    def _keep(self, failure: Failure, error: EdgebenchError) -> Failure:
        """Store a failure that came before the job, so that the task's link can show it."""
        if not isinstance(error, GateError | StoreError):  # a gate's link leads to its night
            with suppress(EdgebenchError):
                store = self.open_store()
                if store.find(failure.id) is None:
                    known = {"project": store.project, "model": self.model_name(store)}
                    failure = failure.model_copy(update={**known, "tags": redact(failure.tags)})
                    store.put(failure)
        self.outcome = failure
        return failure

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


class SourceOperator(StepOperator):
    """A step that takes a model in from outside. Its ``name`` also names the model."""

    def model_name(self, store: Store) -> str | None:
        return str(self.name) if self.name else super().model_name(store)


class RemoteOperator(StepOperator):
    """A step whose job may run elsewhere.

    :param deferrable: Wait in the triggerer, holding no worker slot. ``local`` never defers.
    :param lock_timeout_s: How long the job may wait for the device. Default: two hours.
    """

    def __init__(
        self, *, deferrable: bool = DEFAULT_DEFERRABLE, lock_timeout_s: float | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.deferrable = deferrable
        self.lock_timeout_s = lock_timeout_s


class DeviceOperator(RemoteOperator):
    """A step that runs on the worker or on an SSH device.

    :param device: ``"local"``, or the id of an Airflow ``ssh`` connection.
    """

    template_fields: Sequence[str] = (*StepOperator.template_fields, "device")

    def __init__(self, *, device: str = "local", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.device = device

    def address(self) -> Written:
        return str(self.device)
