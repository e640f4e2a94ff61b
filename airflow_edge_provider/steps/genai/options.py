"""The options of the GenAI step."""

from __future__ import annotations

import re
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, field_validator

from airflow_edge_provider.engine.step import Data, Source
from airflow_edge_provider.options import TEMPLATE, Location

# These name files or logins, which no cache key covers, or write something else than a whole model.
_NOT_FOR_USERS = re.compile(r"hf_.*|.*_(path|file)|filename|config_only|exclude_(embeds|lm_head)")
# The first chooses another rounding, and the second another operator than the one that we round for.
_LEFT_TO_BUILDER = {"algo_config", "use_qdq"}


class GenaiOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    model: Annotated[Source, Location("model")] = Field(
        description="A Hugging Face id, or the path or URL of a checkpoint's folder. A folder with a "
        "genai_config.json is taken as it is."
    )
    precision: Annotated[Literal["fp32", "int4"] | None, TEMPLATE] = Field(
        None,
        description="FP32 is always built too, as the reference. Default: int4, or a ready folder's own.",
    )
    revision: Annotated[str | None, TEMPLATE] = Field(
        None,
        description="A branch, tag or commit of the id; details.revision records the commit. Give a commit "
        "to work offline. Default: main.",
    )
    trust_remote_code: bool = Field(False, description="Let the builder run the Python code of the model.")
    builder_options: dict[str, str | int | bool] = Field(
        {},
        description="The model builder's extra options for int4, such as block_size=16. With algo_config, "
        "the builder's rounding is kept.",
    )
    calibration: Data | None = Field(
        None,
        description="Typical text, on which int4's weights are rounded. Without validation, half of it "
        "checks. Default: text that the model writes.",
    )
    validation: Data | None = Field(
        None, description="Text on which int4 is checked against fp32: a .txt, .csv, .tsv or .jsonl file."
    )
    text_column: str | None = Field(None, description="The column with the text. Default: text or sentence.")
    min_agreement: float | None = Field(
        None, ge=0, le=1, description="Lowest share of next tokens that equal fp32's. Default: 0.8."
    )
    max_perplexity_rise: NonNegativeFloat | None = Field(
        None, description="Largest rise in perplexity over fp32's, as a fraction. Default: 0.15."
    )

    @property
    def tunes(self) -> bool:
        return self.precision != "fp32" and not _LEFT_TO_BUILDER & self.builder_options.keys()

    @field_validator("builder_options")
    @classmethod
    def _only_about_the_graph(cls, options: dict[str, str | int | bool]) -> dict[str, str | int | bool]:
        for name in options:
            if not re.fullmatch(r"\w+", name) or _NOT_FOR_USERS.fullmatch(name):
                raise ValueError(
                    f"{name!r} cannot be set here; run the builder yourself, and give its folder"
                )
        return options
