from typing import Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.validation import validated


class Limit(BaseModel):
    model_config = ConfigDict(extra="forbid")

    latency_ms: float = 1


class Options(BaseModel):
    source: str
    sources: list[str] = []
    threads: int | list[int] = Field(1, description="CPU threads.")
    level: Literal["basic", "extended"] = "basic"
    limits: list[Limit] = []


@pytest.mark.parametrize(
    ("values", "cause", "remedy"),
    [
        ({"sources": []}, "source: it is missing", "add it"),
        ({"sorce": "a"}, "sorce: unknown key", "did you mean 'source'?"),
        (
            {"source": "a", "level": "basik"},
            "level: 'basik' is not valid",
            "did you mean 'basic'? The choices are basic, extended",
        ),
        ({"limits": [{"latency": 1}]}, "limits.0.latency: unknown key", "did you mean 'latency_ms'?"),
        (
            {"source": "a", "threads": "https://me:hunter2@host/x"},
            "threads: Input should be a valid integer, unable to parse string as an integer "
            "(got 'https://host/x')",
            "correct threads. CPU threads.",
        ),
    ],
)
def test_a_complaint_names_the_key_and_the_remedy(values, cause, remedy):
    with pytest.raises(InputError) as raised:
        validated(Options, values)
    assert (raised.value.cause, raised.value.remedy) == (cause, remedy)


def test_a_model_that_holds_secrets_never_quotes_a_value():
    class Login(BaseModel):
        model_config = ConfigDict(hide_input_in_errors=True)

        port: int

    with pytest.raises(InputError, match="device pi: port: ") as raised:
        validated(Login, {"port": "hunter2"}, "device pi")
    assert "hunter2" not in str(raised.value) and raised.value.__context__ is None
