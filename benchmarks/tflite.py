"""Size and accuracy of TFLite conversions, on unseen samples: ``python -m benchmarks.tflite``."""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile

from benchmarks import models

CASES = {
    "resnet50": (models.resnet50, models.photo_crops),
    "minilm": (models.minilm, models.sentences),
}


def convert(model, precision, data, store):
    arguments = ["compile", "tflite", model, "--precision", precision, "--store", store, "--json"]
    arguments += ["--calibration", data("calibration", 32), "--validation", data("validation", 128)]
    command = [sys.executable, "-m", "airflow_edge_provider", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        return " ".join(done.stderr.split())[-600:]
    artifact = json.loads(done.stdout)
    accuracy = artifact["accuracy"]
    return (
        f"{artifact['size_bytes'] / model.stat().st_size:.2f} of the ONNX size, "
        f"cosine {accuracy['cosine']:.4f}, "
        f"top-1 agreement {accuracy['top1_agreement']}, recipe {artifact['details'].get('recipe')}"
    )


def main():
    with tempfile.TemporaryDirectory() as store:
        for name in sys.argv[1:] or CASES:
            model, data = CASES[name]
            for precision in ("fp16", "int8"):
                print(f"{name} {precision}: {convert(model(), precision, data, store)}", flush=True)


if __name__ == "__main__":
    main()
