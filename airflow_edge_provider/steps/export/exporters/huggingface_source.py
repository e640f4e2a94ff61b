"""A transformers model of images, text or audio, with no code from the user."""

from __future__ import annotations

import inspect
import json
from collections.abc import Sequence
from typing import Any

import torch

from .source import Audio, SourceError, need
from .torch_source import TorchSource

_FUNCTION = "write a function that returns (model, example inputs); name it as package.module:function"
_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_EXAMPLE_TOKENS = 16
_ONLY_FOR_TRAINING = "masked_spec_embed"  # wav2vec2 puts it in place of the frames that it hides
_RESNET_DEPTHS = {"resnet50": [3, 4, 6, 3], "resnet101": [3, 4, 23, 3]}


class _Answers(torch.nn.Module):
    """A model with a head gives that head's outputs, without the hidden states behind them."""

    def __init__(self, model: Any, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors: Any) -> dict[str, Any]:
        result = self.model(**dict(zip(self.names, tensors, strict=True)), return_dict=True)
        outputs = {name: value for name, value in result.items() if isinstance(value, torch.Tensor)}
        answers = {name: value for name, value in outputs.items() if "logits" in name or "pred_" in name}
        return {name: value for name, value in answers.items() if not name.startswith("enc_")} or outputs


class HuggingFaceSource(TorchSource):
    def __init__(self, name: str, size: Sequence[int] | None, any_size: bool, audio: Audio | None) -> None:
        """With ``any_size``, an image's height and width stay dynamic, and ``size`` is the usual one."""
        transformers = need("transformers", "genai")
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        architecture = (config.architectures or ["AutoModel"])[0]
        if architecture == "WhisperForCausalLM":
            raise SourceError(
                f"{name} is Whisper's decoder alone", "export the whole model's id, for its encoder"
            )
        encoder_only = config.model_type == "whisper" and "Classification" not in architecture
        decodes = getattr(config, "is_encoder_decoder", False) and config.model_type != "whisper"
        if decodes and "Detection" not in architecture:
            raise SourceError(f"{name} has an encoder and a decoder", _FUNCTION)
        kind = getattr(transformers, architecture, transformers.AutoModel)
        renames = _replace_timm_resnet(transformers, config)
        model, report = kind.from_pretrained(
            name, config=config, key_mapping=renames, use_safetensors=True, output_loading_info=True
        )
        # transformers would fill them with random values.
        if missing := sorted(key for key in report["missing_keys"] if not key.endswith(_ONLY_FOR_TRAINING)):
            raise SourceError(f"{name} lacks weights for {', '.join(missing[:3])}", _FUNCTION)
        if encoder_only:
            model = model.get_encoder()
            architecture = type(model).__name__
        example, dimensions = _audio_example(model, audio) if audio else _example(model, name, size)
        self.metadata = {"task": architecture}
        if any_size and size and "pixel_values" in example:
            dimensions[2:] = "height", "width"
            self.metadata["imgsz"] = json.dumps(list(size))
        super().__init__(_Answers(model.float(), list(example)))
        self.example = {key: tensor.numpy() for key, tensor in example.items()}
        self.specs = [
            {"name": key, "dtype": array.dtype.name, "shape": dimensions}
            for key, array in self.example.items()
        ]
        self.about = {"revision": getattr(config, "_commit_hash", None)}
        if encoder_only:
            self.about["part"] = "encoder"
        labels = [str(label) for _, label in sorted((config.id2label or {}).items())]
        if labels and not labels[0].startswith("LABEL_"):
            self.metadata["names"] = json.dumps(labels)


def _replace_timm_resnet(transformers: Any, config: Any) -> dict[str, str] | None:
    """DETR names timm's ResNet, which needs timm and torchvision. transformers has the same network.

    Returns the new names of its weights.
    """
    backbone = getattr(config, "backbone_config", None)
    depths = _RESNET_DEPTHS.get(getattr(backbone, "backbone", None) or "")
    if config.model_type != "detr" or not depths or config.dilation:
        return None
    config.backbone_config = transformers.ResNetConfig(depths=depths, out_indices=[1, 2, 3, 4])
    parts = {"downsample.0": "shortcut.convolution", "downsample.1": "shortcut.normalization"}
    for number in range(3):
        parts[f"conv{number + 1}"] = f"layer.{number}.convolution"
        parts[f"bn{number + 1}"] = f"layer.{number}.normalization"
    names = {"conv1": "embedder.embedder.convolution", "bn1": "embedder.embedder.normalization"} | {
        f"layer{stage + 1}.{block}.{old}": f"encoder.stages.{stage}.layers.{block}.{new}"
        for stage, depth in enumerate(depths)
        for block in range(depth)
        for old, new in parts.items()
    }
    return {f"conv_encoder.model.{old}.": f"conv_encoder.model.{new}." for old, new in names.items()}


def _audio_example(model: Any, audio: Audio) -> tuple[dict[str, Any], list[int | str]]:
    values = torch.randn(1, *audio["shape"], generator=torch.Generator().manual_seed(0))
    example = {model.main_input_name: values}
    if audio["masked"]:
        example["attention_mask"] = mask = torch.ones_like(values, dtype=torch.int64)
        mask[:, -mask.shape[1] // 8 :] = 0  # as for text
    return example, ["batch", "time"] if audio["any_length"] else ["batch", *audio["shape"]]


def _example(model: Any, name: str, size: Sequence[int] | None) -> tuple[dict[str, Any], list[int | str]]:
    """The inputs, and the shape that they all have in the file."""
    config, generator = model.config, torch.Generator().manual_seed(0)
    if model.main_input_name == "pixel_values":
        size = size or getattr(config, "image_size", None)
        if not size:
            raise SourceError(f"{name} states no image size", "give shapes, such as pixel_values=1x3x224x224")
        shape = [getattr(config, "num_channels", 3), *([size, size] if isinstance(size, int) else size)]
        return {"pixel_values": torch.randn(1, *shape, generator=generator)}, ["batch", *shape]
    if model.main_input_name != "input_ids" or not hasattr(config, "vocab_size"):
        remedy = f"a model of audio needs its feature extractor's files; for others, {_FUNCTION}"
        raise SourceError(f"{name} takes neither images alone nor text alone", remedy)
    ids = torch.randint(config.vocab_size, (1, _EXAMPLE_TOKENS), generator=generator)
    mask = torch.ones_like(ids)
    mask[:, -2:] = 0  # without padding, transformers may leave the mask out of the graph
    tensors = dict(zip(_TOKEN_INPUTS, (ids, mask, torch.zeros_like(ids)), strict=True))
    taken = inspect.signature(model.forward).parameters
    if getattr(config, "type_vocab_size", 0) < 2:
        del tensors["token_type_ids"]
    return {key: tensor for key, tensor in tensors.items() if key in taken}, ["batch", "sequence"]
