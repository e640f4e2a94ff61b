from pathlib import Path


def test_all_that_the_first_release_offered_is_still_there():
    """The task ids come from a fleet file with every key of that release, so its keys are tested too."""
    from tests.upgrade.surface import surface

    released = (Path(__file__).with_name("release-1") / "surface.txt").read_text().splitlines()
    now = set(surface())
    assert len(released) > 500 and [line for line in released if line not in now] == []
    known = {line.split()[0] for line in released}
    assert {line for line in now if line.endswith(", required") and line.split()[0] in known} <= set(released)
