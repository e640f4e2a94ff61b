"""The tasks that one ``TaskEvaluator`` defines. The first that recognizes a model takes it."""

from __future__ import annotations

from airflow_edge_provider.accuracy.tasks.base import TaskEvaluator
from airflow_edge_provider.accuracy.tasks.ctc import CtcEvaluator
from airflow_edge_provider.accuracy.tasks.entities import EntityEvaluator
from airflow_edge_provider.accuracy.tasks.ranking import RankingEvaluator

_EVALUATORS: list[type[TaskEvaluator]] = [CtcEvaluator, RankingEvaluator, EntityEvaluator]
TASKS = {evaluator.task: evaluator for evaluator in _EVALUATORS}
