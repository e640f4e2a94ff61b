import math

import pytest

from airflow_edge_provider.runtimes.genai.gate import judge, limits_for


def scores(perplexity, agreeing=100):
    predicted = [0] * agreeing + [1] * (100 - agreeing)
    return {
        "tokens": [0] * 100,
        "predicted": predicted,
        "losses": [math.log(perplexity)] * 100,
        "answers": [],
    }


# The first three are SmolLM2-135M's figures: as built, and with a large or a small matrix zeroed.
@pytest.mark.parametrize(
    ("precision", "perplexity", "agreeing", "reasons"),
    [
        ("int4", 23.4, 86, []),
        ("int4", 26.9, 75, ["agreement", "perplexity"]),
        ("int4", 25.0, 78, ["agreement"]),
        ("int4", 25.4, 100, ["perplexity"]),
        ("int4", 25.3, 80, []),
        ("int4", 22, 79, ["agreement"]),
        ("fp32", 23.4, 86, ["agreement", "perplexity"]),
    ],
)
def test_the_default_limits(precision, perplexity, agreeing, reasons):
    accuracy = judge(scores(perplexity, agreeing), scores(22), limits_for(precision, None, None), 49152, True)
    assert [reason.split()[0] for reason in accuracy.reasons] == reasons and accuracy.passed == (not reasons)
    assert (accuracy.score, accuracy.agreement) == pytest.approx((perplexity, agreeing / 100))


def test_a_model_that_only_guesses_fails_even_where_it_equals_its_reference():
    accuracy = judge(scores(1000), scores(1000), limits_for("int4", 0, 100), 1000, True)
    assert not accuracy.passed and "guessing" in accuracy.reasons[0]
