"""The first code on a device: find the agent by its hash, or ask for it, then serve.

The controller sends this file's text to a bare interpreter, so it imports only the standard library,
and checks the version before anything that an older Python would not know.
"""

import os
import sys

GREETING = "edgebench-agent "
REQUEST = GREETING + "wanted"
PACKAGE = "edgebench_agent"
MODULES_REMEDY = "install the whole standard library: python3-modules on Yocto, python3 on Debian or OpenWrt"


def say(line: str) -> None:
    # The leading newline ends whatever a login script left unfinished.
    sys.stdout.write("\n" + line + "\n")
    sys.stdout.flush()


def greet(problem: str = "null") -> None:
    say(GREETING + '{"problem": ' + problem + "}")


def refuse(kind: str, cause: str, remedy: str) -> None:
    import json

    greet(json.dumps({"kind": kind, "cause": cause, "remedy": remedy}))


def read(path: str) -> bytes:
    try:
        with open(path, "rb") as stream:
            return stream.read()
    except OSError:
        return b""


def write(path: str, content: bytes) -> None:
    """In one rename, since another login may be reading or writing the same file."""
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    partial = path + "." + os.urandom(8).hex()
    try:
        with open(partial, "wb") as stream:
            stream.write(content)
        os.replace(partial, path)
    finally:
        if os.path.exists(partial):
            os.unlink(partial)


def install(home: str, sha256: str) -> None:
    """Check the kept archive against its hash, and each module against the archive. Replace what differs."""
    import hashlib
    import json
    import zlib

    kept = os.path.join(home, "archive.json")
    archive = read(kept)
    if hashlib.sha256(archive).hexdigest() != sha256:
        say(REQUEST)
        archive = zlib.decompress(sys.stdin.buffer.read(int(sys.stdin.buffer.readline())))
        write(kept, archive)
    for name, text in json.loads(archive).items():
        path = os.path.join(home, PACKAGE, name)
        if not os.path.exists(path) or read(path) != text.encode():
            write(path, text.encode())


def serve() -> None:
    import importlib
    import json

    header = json.loads(sys.stdin.buffer.readline().decode())
    if sys.version_info[:2] < tuple(header["min_python"]):
        cause = "its Python is " + sys.version.split()[0] + ", and 3.8 or later is needed"
        refuse("input", cause, "name a newer one in the connection's python extra")
        return
    settings = header["settings"]
    root = os.path.abspath(os.path.expanduser(settings["work_dir"]))
    settings["work_dir"] = os.path.normpath(os.path.join(root, header["subfolder"]))
    home = os.path.join(settings["work_dir"], "agent", header["sha256"][:16])
    try:
        os.makedirs(root, mode=0o700, exist_ok=True)
        os.makedirs(home, mode=0o700, exist_ok=True)
        os.utime(home)  # first, so that no job sweeps it away as unused
        install(home, header["sha256"])
    except OSError as error:
        cause = "cannot write to " + root + ": " + str(error.strerror)
        refuse(
            "disk", cause, "free space there, or name a writable folder in the connection's work_dir extra"
        )
        return
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    os.environ["PYTHONUTF8"] = "1"  # file names must mean the same in every locale
    sys.path.insert(0, home)
    server = importlib.import_module(PACKAGE + ".job.server")
    greet()
    server.serve(settings)


def main() -> None:
    try:
        serve()
    except ImportError as error:  # json may be the one, so this is written out by hand
        cause = "its Python lacks the standard module " + str(error.name)
        greet('{"kind": "input", "cause": "' + cause + '", "remedy": "' + MODULES_REMEDY + '"}')
        sys.stdin.buffer.read()  # leaving now could break the pipe before the controller reads this


if __name__ == "__main__":
    main()
