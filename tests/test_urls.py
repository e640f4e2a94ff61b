import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.urls import redact, without_secrets


@pytest.mark.parametrize(
    ("url", "clean"),
    [
        ("https://me:SECRET@host:8443/a/m.onnx?sig=SECRET&x=a@b/c", "https://host:8443/a/m.onnx"),
        ("https://SECRET@host/m.onnx", "https://host/m.onnx"),
        ("https://host/my data.npz?sig=SECRET", "https://host/my data.npz"),
        ("https://me:SECRET@[::1]:80/m.onnx", "https://[::1]:80/m.onnx"),
        ("s3://KEY:SE/CR+ET@bucket/m@2.onnx", "s3://bucket/m@2.onnx"),
        ("ssh://pi:SE?CR#ET@board:22?private_key_passphrase=SECRET", "ssh://pi@board:22"),
        ("ssh://pi:12/SECRET@board?proxy_jump=me:SECRET@gate", "ssh://pi@board"),
        ("zip://m.onnx::https://me:SECRET@host/all.zip?sig=SECRET", "zip://m.onnx::https://host/all.zip"),
    ],
)
def test_a_url_loses_its_password_and_its_signature(url, clean):
    assert without_secrets(url) == redact(url) == clean


@pytest.mark.parametrize(
    "text",
    [
        "models/what?.onnx",
        "file:///models/a@b?.onnx",
        "models:/net@champion",
        "ssh://pi@board:2222",
        "https://console.example/home?region=us-west-2#/mobile/projects/a-1/runs/b",
        "https://host:8080/net@2.onnx",
        "abfs://container@account.dfs.core.windows.net/m.onnx",
    ],
)
def test_what_holds_no_secret_is_unchanged(text):
    assert without_secrets(text) == redact(text) == text


@given(st.from_regex(r"[a-z][!-.0-9;-?A-~]{0,12}(/[a-z]{1,4})?", fullmatch=True))
def test_no_password_survives_in_a_sentence(password):
    error = InputError(f"cannot read 'ftp://me:{password}@host/m.onnx?sig=1': it is empty")
    assert error.cause == "cannot read 'ftp://host/m.onnx': it is empty"
    assert error.args[0] == error.cause


def test_urls_are_found_at_any_depth():
    options = {"plugins": ["https://host/a.so?sig=1"], "shape": (1, 3), "note": None}
    assert redact(options) == options | {"plugins": ["https://host/a.so"]}
