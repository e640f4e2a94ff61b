"""Audio over SSH: the memory of an hour against that of six minutes, and the time that preprocessing takes.

The models are tiny. The device is a work folder behind a loopback sshd.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
import soxr

from airflow_edge_provider.data.options import DataOptions
from airflow_edge_provider.records import TensorSpec
from benchmarks.whole_sets import invoke
from tests.support import speech
from tests.support.data import loaded
from tests.support.sshd import Sshd

RATE = 16000
MOST_MEMORY_RATIO = 1.2
EXTRACTORS = {"facebook/wav2vec2-base-960h": ["batch", "time"], "openai/whisper-tiny": ["batch", 80, 3000]}


def utterances(folder, minutes):
    """Of about five seconds, with transcripts."""
    speech.utterances(folder / "clips", round(minutes * 12), words=11, rate=RATE)
    model = speech.recognizer(folder / "net.onnx", rate=RATE)
    return [
        model,
        "--reference",
        model,
        "--inputs",
        folder / "clips",
        "--preprocess",
        f'{{"sample_rate": {RATE}}}',
    ]


def one_recording(folder, minutes):
    """In stereo at 44.1 kHz, for a model that takes its first half second."""
    second = np.stack([speech.say("d" * 10, 44100)[:44100]] * 2, 1)
    with soundfile.SoundFile(folder / "long.wav", "w", 44100, 2) as file:
        for _ in range(round(minutes * 60)):
            file.write(second)
    model = speech.spotter(folder / "net.onnx")
    return [
        model,
        "--reference",
        model,
        "--inputs",
        folder / "long.wav",
        "--preprocess",
        '{"sample_rate": 8000}',
    ]


def memory(sshd, make, minutes):
    """The worker's peak, in megabytes."""
    with tempfile.TemporaryDirectory() as name:
        (disk := Path(name, "disk")).mkdir()
        record, _, figures = invoke(Path(name), make(Path(name), minutes), sshd.device(disk / "work"), disk)
    worker, device, _, _, seconds = figures
    assert record["accuracy"]["passed"] and record["accuracy"]["score"] in (None, 0)
    print(
        f"| {make.__name__} | {minutes} | {record['accuracy']['samples']} | {worker} | {device} | {seconds} |"
    )
    return float(worker.removesuffix(" MB").replace(",", ""))


def preprocessing(folder, model, shape, turns=5):
    """Our CPU time over that of a loop with transformers' extractor, which stores and hashes nothing."""
    from transformers import AutoFeatureExtractor

    extractor, specs = (
        AutoFeatureExtractor.from_pretrained(model),
        [TensorSpec(name="x", dtype="float32", shape=shape)],
    )
    extractor.save_pretrained(saved := folder.parent / "extractor")

    def ours():
        with tempfile.TemporaryDirectory() as name:
            loaded(folder, specs, Path(name), options=DataOptions(preprocess=saved), use="validation")

    def theirs():
        for file in sorted(folder.glob("*.wav")):
            extractor(soxr.resample(*soundfile.read(file, dtype="float32"), RATE), sampling_rate=RATE)

    def seconds(run):
        started = time.process_time()
        run()
        return time.process_time() - started

    times = [(seconds(ours), seconds(theirs)) for _ in range(turns + 1)][1:]
    ratios = [mine / other for mine, other in times]
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{model}: {statistics.median(ratios):.2f} ({spread}) of transformers' time; {times[0][0]:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", nargs=2, type=float, default=[6, 60])
    lengths = parser.parse_args().minutes
    print("| Audio | Minutes | Clips | Worker's memory | Device's memory | Time |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as name, Sshd(Path(name, "sshd")) as sshd:
        peaks = [[memory(sshd, make, minutes) for minutes in lengths] for make in (utterances, one_recording)]
        folder = speech.utterances(Path(name, "clips"), 72, words=11, rate=44100)
        for model, shape in EXTRACTORS.items():
            preprocessing(folder, model, shape)
    ratios = [long / short for short, long in peaks]
    print("The worker's memory, long against short:", ", ".join(f"{ratio:.2f}" for ratio in ratios))
    assert max(ratios) <= MOST_MEMORY_RATIO


if __name__ == "__main__":
    main()
