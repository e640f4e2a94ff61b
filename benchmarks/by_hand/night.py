"""night.py PHOTOS CLASSES THREADS MODEL ...: each model's top-1 and median, with no checks and no records.

It times about as many runs as a profile does, but in one process.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

photos, classes, threads, *models = sys.argv[1:]
paths = sorted(Path(photos).glob("*/*"))
names = Path(classes).read_text().split()
labels = np.array([names.index(path.parent.name) for path in paths])


def pixels(path):
    with Image.open(path) as photo:
        (width, height), side = photo.size, min(photo.size) * 0.875
        box = (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2
        crop = np.asarray(photo.convert("RGB").resize((224, 224), Image.BILINEAR, box), np.float32)
    mean, std = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
    return np.ascontiguousarray(((crop / 255 - mean) / std).transpose(2, 0, 1)[None])


images = list(map(pixels, paths))
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(threads)
for model in models:
    session = onnxruntime.InferenceSession(model, options)
    answers = [session.run(None, {"image": image})[0].argmax() for image in images]
    samples, until = [], time.perf_counter() + 6
    while len(samples) < 1020 and (started := time.perf_counter()) < until:
        session.run(None, {"image": images[0]})
        samples.append(time.perf_counter() - started)
    print(np.mean(answers == labels), statistics.median(samples) * 1e3)
