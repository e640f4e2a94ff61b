"""Which samples calibrate a build, and which check it. One that does both leaves the build unverified.

The chosen samples are part of a build's cache key, so the rule cannot change without a rebuild.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from airflow_edge_provider.errors import InputError
from airflow_edge_provider.records import Code, Message, message

if TYPE_CHECKING:
    from airflow_edge_provider.data.dataset import Dataset
    from airflow_edge_provider.data.samples import Sample
    from airflow_edge_provider.records import Accuracy, Artifact

MOST_RECORDED = 256  # the indices go into a record, which travels through XCom
_FEW_SAMPLES = 30
# On random data the top class is a coin toss, but a wrong build still shows in the values.
GATE_FOR_RANDOM_DATA: dict[str, object] = {"min_agreement": 0, "metric": None}
BUILD_CHECK_BYTES = 2 * 2**30  # of inputs and outputs; a build writes them out, and may run them many times


@dataclass(frozen=True)
class Split:
    calibration: Dataset
    validation: Dataset
    verified: bool
    warnings: Sequence[Message | str]
    held_out: list[int] | None = None  # calibration samples that check, where no validation is given
    unseen: list[int] | None = None  # validation samples that check, where the others calibrate

    @property
    def sha256(self) -> str:
        return f"{self.calibration.sha256}:{self.validation.sha256}"


def keep_apart(calibration: Dataset, validation: Dataset | None) -> Split:
    """A sample that is in both stays in one. Without validation, half of the calibration data checks."""
    ours = _fingerprints(calibration, finite=True)
    warnings = []
    if validation:
        theirs = _fingerprints(validation, finite=False)
        shared = set(ours) & set(theirs)
        if not shared:
            return Split(calibration, validation, True, [])
        own_calibration, own_validation = (
            [index for index, sample in enumerate(side) if sample not in shared] for side in (ours, theirs)
        )
        notice = f"{len(shared)} samples are in both the calibration and the validation data"
        if len(own_calibration) >= max(len(own_validation), 1) or 2 * len(own_calibration) >= len(ours):
            warning = f"{notice}; they were used only to validate"
            return Split(calibration.subset(own_calibration), validation, True, [warning])
        if own_validation:
            warning = f"{notice}; they were used only to calibrate"
            checking = validation.subset(own_validation)
            return Split(calibration, checking, True, [warning], unseen=own_validation)
        calibration, ours = validation, theirs
        warnings.append(f"{notice}; half were used for each")
    if len(set(ours)) < 2:
        warning = f"unverified: {calibration.name} has one distinct sample, which both calibrated and checked"
        return Split(calibration, calibration, False, [message(Code.UNVERIFIED, warning)])
    chosen = half(ours)
    halves = calibration.subset(sorted(set(range(len(ours))) - set(chosen))), calibration.subset(chosen)
    if validation:
        return Split(*halves, True, warnings, unseen=chosen)
    return Split(*halves, True, warnings, held_out=chosen[:: math.ceil(len(chosen) / MOST_RECORDED)])


def within_build_limit(data: Dataset, model: Artifact) -> tuple[Dataset, list[Message]]:
    """All of the data, or as large a sample as a build's own check takes, with a warning that says so."""
    shapes = [spec.shape or [] for spec in model.output_specs]
    values = sum(math.prod(size for size in shape if isinstance(size, int)) for shape in shapes)
    sample_bytes = data.size_bytes / len(data) + 4 * values / data.example_size
    count = max(_FEW_SAMPLES, int(BUILD_CHECK_BYTES / max(sample_bytes, 1)))
    count += -count % data.example_size
    if len(data) <= count:
        return data, []
    text = f"the build was checked on {count:,} of {len(data):,} samples; invoke and a night check them all"
    return data.sample(count), [message(Code.UNPROVEN, text)]


def few_samples(accuracy: Accuracy) -> list[str]:
    """The warning for a calibrated build whose check was small."""
    if accuracy.verified and accuracy.samples < _FEW_SAMPLES:
        return [f"the gate saw only {accuracy.samples} samples; give more validation data"]
    return []


def half(fingerprints: Sequence[bytes]) -> list[int]:
    """Chosen at random, because data is often sorted by class. Copies of a sample stay on one side."""
    import numpy as np

    distinct = list(dict.fromkeys(fingerprints))
    held = {distinct[index] for index in np.random.default_rng(0).permutation(len(distinct))[::2]}
    return [index for index, sample in enumerate(fingerprints) if sample in held]


def _fingerprints(data: Dataset, *, finite: bool) -> list[bytes]:
    import numpy as np

    found = []
    for index in range(len(data)):
        digest = hashlib.sha256()
        for name, array in data.subset([index]).batches()[0].items():
            if finite and array.dtype.kind == "f" and not np.isfinite(array).all():
                raise InputError(
                    f"sample {index} of {data.name} holds NaN or infinity in {name!r}, "
                    "which would make the scales infinite",
                    "remove or repair that sample (the first is sample 0)",
                )
            digest.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
        # Two files may pad the same sentence to different lengths.
        found.append((_text_key(data.samples[index]) if data.samples else None) or digest.digest())
    return found


def _text_key(sample: Sample) -> bytes:
    """A query's passages stay on one side."""
    texts = [sample.text] if sample.is_query else [sample.text, sample.text_pair]
    return "\0".join(filter(None, texts)).encode()
