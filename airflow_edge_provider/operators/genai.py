"""Build a language model for ONNX Runtime GenAI."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow_edge_provider.operators.base import StepOperator

if TYPE_CHECKING:
    from airflow_edge_provider.store import Store


class GenaiCompileOperator(StepOperator):
    """Build a language model on the worker, and check INT4 against FP32. Returns an ``artifact`` record.

    :param model: A Hugging Face id, or the path or URL of such a model's folder or of a ready GenAI folder.
    :param precision: ``fp32`` or ``int4``. Default: ``int4``, or a ready folder's own.
    :param revision: A branch, tag or commit of the id. The record holds the commit.
    :param trust_remote_code: Let the builder run the Python code of the model.
    :param builder_options: The model builder's extra options for ``int4``, such as ``{"block_size": 16}``.
    :param validation: Text for the check: a ``.txt``, ``.csv``, ``.tsv`` or ``.jsonl`` file.
    :param text_column: The column with the text. Default: ``text`` or ``sentence``.
    :param min_agreement: Lowest share of next tokens that equal FP32's. Default: 0.55.
    :param max_perplexity_rise: Largest rise in perplexity over FP32's, as a fraction. Default: 0.75.
    """

    template_fields: Sequence[str] = (
        *StepOperator.template_fields,
        "model",
        "precision",
        "revision",
        "validation",
    )
    step_class = "steps.genai.step:GenaiStep"

    def __init__(
        self,
        *,
        model: Any,
        precision: str | None = None,
        revision: str | None = None,
        trust_remote_code: bool = False,
        builder_options: Mapping[str, str | int | bool] | None = None,
        validation: Any = None,
        text_column: str | None = None,
        min_agreement: float | None = None,
        max_perplexity_rise: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.model = model
        self.precision = precision
        self.revision = revision
        self.trust_remote_code = trust_remote_code
        self.builder_options = builder_options
        self.validation = validation
        self.text_column = text_column
        self.min_agreement = min_agreement
        self.max_perplexity_rise = max_perplexity_rise

    def model_name(self, store: Store) -> str | None:
        return str(self.name) if self.name else super().model_name(store)
