"""Real output of trtexec, benchmark_model and telemetry tools, which is kept outside the repository."""

from pathlib import Path

import pytest

RECORDINGS = Path(__file__).resolve().parents[3] / "shared" / "recordings"
needs_recordings = pytest.mark.skipif(
    not RECORDINGS.is_dir(), reason="the recordings are not beside this checkout, in ../shared/recordings"
)
