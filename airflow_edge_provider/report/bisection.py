"""The rows of a bisection's table. A file that stands in several rows was compared only once."""

from __future__ import annotations

from typing import NamedTuple

from airflow_edge_provider.records import Bisection, Version, VersionComparison


class VersionRow(NamedTuple):
    version: Version
    role: str | None  # first bad, or last good
    comparison: VersionComparison | None  # of its file
    same_as: Version | None  # the first row with the same file, unless that is this one


def version_rows(record: Bisection) -> list[VersionRow]:
    versions = record.versions
    hashes = [version.sha256 for version in versions]
    compared = {hashes[done.index]: done for done in record.comparisons}
    roles = {}
    if record.first_bad_sha256:
        bad = hashes.index(record.first_bad_sha256)
        roles = {bad - 1: "last good", bad: "first bad"}
    firsts = map(hashes.index, hashes)
    return [
        VersionRow(
            version, roles.get(at), compared.get(version.sha256), versions[first] if first < at else None
        )
        for at, (version, first) in enumerate(zip(versions, firsts, strict=True))
    ]
