"""The models and data that the benchmarks share, made on first use and kept outside the repository.

Needs the ``bench`` group and the ``torch`` extra. ``python -m benchmarks.models`` makes the models.
The photos come with scikit-image, which credits each one; the sentences are from the Python reference.
"""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

CACHE = Path(os.environ.get("EDGEBENCH_BENCH_CACHE", "~/.cache/edgebench-benchmarks")).expanduser()
SPLITS = ("calibration", "validation", "test")
TOKENS = 32

_MINILM = "Xenova/all-MiniLM-L6-v2"
_PHOTOS = (
    "astronaut.png",
    "chelsea.png",
    "coffee.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "motorcycle_left.png",
    "rocket.jpg",
)


def cached(name, write) -> Path:
    path = CACHE / name
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            write(Path(folder, name))
            Path(folder, name).replace(path)
    return path


def _logits_only(classifier):
    import torch

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = classifier

        def forward(self, pixel_values):
            return self.model(pixel_values=pixel_values).logits

    return Logits().eval()


def resnet50_module():
    """Pretrained microsoft/resnet-50: ``pixel_values`` [N, 3, 224, 224] to ``logits`` [N, 1000]."""
    from transformers import ResNetForImageClassification

    return _logits_only(ResNetForImageClassification.from_pretrained("microsoft/resnet-50"))


def mobilenet_v2_module():
    """MobileNetV2 with seeded, untrained weights: good for timing, not for accuracy."""
    import torch
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    torch.manual_seed(0)
    model = MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=1000, tf_padding=False))
    # With its initial batch statistics the signal fades to zero on the way through the network.
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(pixel_values=torch.from_numpy(np.load(photo_crops("calibration", 8))["pixel_values"]))
    return _logits_only(model)


def _export(factory, path):
    import torch

    torch.onnx.export(
        factory(),
        (torch.zeros(1, 3, 224, 224),),
        path,
        input_names=["pixel_values"],
        output_names=["logits"],
        dynamic_axes={"pixel_values": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


def resnet50() -> Path:
    return cached("resnet50.onnx", lambda path: _export(resnet50_module, path))


def mobilenet_v2() -> Path:
    return cached("mobilenet_v2.onnx", lambda path: _export(mobilenet_v2_module, path))


def other_weights(source, path, seed, share=0.1):
    """The same graph, with each weight changed by up to this share of itself."""
    model, rng = onnx.load(source), np.random.default_rng(seed)
    for tensor in model.graph.initializer:
        if len(tensor.dims) > 1:
            value = numpy_helper.to_array(tensor)
            changed = value * rng.uniform(1 - share, 1 + share, value.shape).astype(value.dtype)
            tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))
    onnx.save(model, path)
    return path


def minilm() -> Path:
    """Three int64 inputs of [batch, tokens] to ``last_hidden_state``."""

    def write(path):
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(_MINILM, "onnx/model.onnx"), path)

    return cached("minilm.onnx", write)


def photo_crops(split: str, count: int) -> Path:
    """An ``.npz`` of random square crops of seven photos. The splits share photos, but not crops."""

    def write(path):
        import skimage.data
        from PIL import Image

        photos = [Image.open(Path(skimage.data.__file__).with_name(name)).convert("RGB") for name in _PHOTOS]
        random = np.random.default_rng(SPLITS.index(split))
        crops = np.empty((count, 3, 224, 224), np.float32)
        for index in range(count):
            photo = photos[index % len(photos)]
            side = int(min(photo.size) * random.uniform(0.4, 1))
            left, top = (int(random.integers(size - side + 1)) for size in photo.size)
            crop = photo.crop((left, top, left + side, top + side)).resize((224, 224), Image.BILINEAR)
            pixels = (np.asarray(crop) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
            crops[index] = pixels.transpose(2, 0, 1)
        np.savez(path, pixel_values=crops)

    return cached(f"crops-{split}-{count}.npz", write)


def sentences(split: str, count: int) -> Path:
    """An ``.npz`` of sentences as MiniLM's inputs, ``TOKENS`` long. No sentence is in two splits."""

    def write(path):
        from pydoc_data.topics import topics

        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer

        text = " ".join(" ".join(topics.values()).split())
        found = sorted(set(re.findall(r"(?<=\. )[A-Z][A-Za-z,;()'\"“”’\- ]{40,200}\.(?= )", text)))
        np.random.default_rng(0).shuffle(found)
        share = found[SPLITS.index(split) :: len(SPLITS)]
        if count > len(share):
            raise ValueError(f"there are {len(share)} {split} sentences, not {count}")
        tokenizer = Tokenizer.from_file(hf_hub_download(_MINILM, "tokenizer.json"))
        tokenizer.enable_padding(length=TOKENS)
        tokenizer.enable_truncation(TOKENS)
        encoded = tokenizer.encode_batch(share[:count])
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        arrays = {name: [getattr(each, field) for each in encoded] for name, field in fields.items()}
        np.savez(path, **{name: np.array(rows, np.int64) for name, rows in arrays.items()})

    return cached(f"sentences-{split}-{count}.npz", write)


if __name__ == "__main__":
    for loader in (resnet50, minilm, mobilenet_v2):
        print(loader())
