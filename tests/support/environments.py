"""Other Python environments, made once and kept between test runs."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

CACHE = Path(__file__).parents[2] / ".venv-others"
_ENVIRONMENT = dict(os.environ)  # from before any test moves HOME


def find_python(version):
    """pyenv's build of that version, or else what uv finds or downloads."""
    root = Path(_ENVIRONMENT.get("PYENV_ROOT") or Path(_ENVIRONMENT["HOME"]) / ".pyenv")
    return str(next(iter(sorted(root.glob(f"versions/{version}.*/bin/python"))), version))


def environment(version, *requirements):
    """The interpreter of an environment with this Python version and these packages alone."""
    folder = CACHE / f"{version}-{hashlib.sha256(repr(requirements).encode()).hexdigest()[:10]}"
    python = folder / "bin" / "python"
    CACHE.mkdir(exist_ok=True)
    with open(f"{folder}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "ready").exists():
            shutil.rmtree(folder, ignore_errors=True)
            uv = [sys.executable, "-m", "uv", "--quiet", "--no-config"]
            subprocess.run(
                [*uv, "venv", "--python", find_python(version), folder], check=True, env=_ENVIRONMENT
            )
            if requirements:
                install = [*uv, "pip", "install", "--python", python, *requirements]
                subprocess.run(install, check=True, env=_ENVIRONMENT)
            (folder / "ready").touch()
    return python
