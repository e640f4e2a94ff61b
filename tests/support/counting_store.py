"""A folder opened as an object store that counts its requests, as S3 would bill them."""

import math
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

_KEYS_PER_LISTING = 1000


@contextmanager
def counting(folder):
    """Yields the store's URL, and a Counter of GET, LIST, HEAD, PUT and DELETE."""
    calls, lock, local = Counter(), threading.Lock(), LocalFileSystem()

    def count(kind, requests=1):
        with lock:
            calls[kind] += requests

    class Counting(fsspec.AbstractFileSystem):
        protocol = "counted"
        cachable = False

        def cat_file(self, path, **_):
            count("GET")
            return local.cat_file(path)

        def get_file(self, path, target, **_):
            Path(target).write_bytes(self.cat_file(path))

        def pipe_file(self, path, content, **_):
            count("PUT")
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            local.pipe_file(path, content)

        def _open(self, path, mode, **options):
            count("PUT")
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            return local._open(path, mode, **options)

        def rm_file(self, path):
            count("DELETE")
            local.rm_file(path)

        def info(self, path, **_):
            count("HEAD")
            return local.info(path)

        def ls(self, path, detail=True, **_):
            count("LIST")
            found = local.ls(path, detail=detail)
            count("LIST", max(math.ceil(len(found) / _KEYS_PER_LISTING) - 1, 0))
            return found

    fsspec.register_implementation("counted", Counting, clobber=True)
    yield f"counted://{folder}", calls
