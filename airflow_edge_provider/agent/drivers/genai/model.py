"""Loading a language model, and generating with it."""

from __future__ import annotations

import json
from itertools import takewhile
from pathlib import Path
from typing import Any, TypedDict

from ...task import WorkError


class ModelArgs(TypedDict):
    model: str  # its genai_config.json
    inputs: str  # a JSON list of texts
    threads: int | None
    context_length: int


def read_texts(args: ModelArgs) -> list[str]:
    return json.loads(Path(args["inputs"]).read_bytes())


def load(args: ModelArgs, **session_options: object) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    import onnxruntime_genai as genai

    if args["threads"]:
        session_options["intra_op_num_threads"] = args["threads"]
    try:
        config = genai.Config(str(Path(args["model"]).parent))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": session_options}}}))
        model = genai.Model(config)
        return model, genai.Tokenizer(model)
    except RuntimeError as error:
        raise WorkError(
            f"ONNX Runtime GenAI {genai.__version__} cannot load the model: {error}",
            "install the version that built the model, or build it again",
            "input",
        ) from error


def start_tokens(args: ModelArgs) -> list[int]:
    """What the model's tokenizer puts before every text: its BOS token, or nothing.

    The runtime adds none by default. Its ``add_special_tokens`` goes by the tokenizer's class, and so
    gives a BOS token to models such as Phi-3, which take none.
    """
    path = Path(args["model"]).with_name("tokenizer.json")
    processor = json.loads(path.read_bytes()).get("post_processor") if path.exists() else None
    if processor:
        return _added_before(processor)
    if json.loads(path.with_name("tokenizer_config.json").read_bytes()).get("add_bos_token"):
        return [json.loads(Path(args["model"]).read_bytes())["model"]["bos_token_id"]]
    return []


def _added_before(processor: dict[str, Any]) -> list[int]:
    if processor["type"] == "Sequence":
        return [token for inner in reversed(processor["processors"]) for token in _added_before(inner)]
    if processor["type"] == "TemplateProcessing":
        pieces = takewhile(lambda piece: "SpecialToken" in piece, processor["single"])
        names = [piece["SpecialToken"]["id"] for piece in pieces]
        return [token for name in names for token in processor["special_tokens"][name]["ids"]]
    return [processor["cls"][1]] if "cls" in processor else []


def encode(tokenizer: Any, text: str, start: list[int]) -> list[int]:
    """The text's tokens, without the start tokens that a chat template may have written into it."""
    tokens = tokenizer.encode(text).tolist()
    return tokens[len(start) :] if tokens[: len(start)] == start else tokens


def greedy(model: Any, length: int, *, may_stop: bool = False) -> Any:
    """A generator of ``length`` tokens, with the prompt. It overrides the search that the model asks for."""
    import onnxruntime_genai as genai

    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(
        do_sample=False,
        num_beams=1,
        repetition_penalty=1.0,
        min_length=0 if may_stop else length,
        max_length=length,
    )
    return genai.Generator(model, parameters)
