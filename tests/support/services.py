"""PostgreSQL, Redis and an S3 server as plain processes on loopback."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support.sshd import free_port, kill_tree, listening, program, wait_for

PROGRAMS = Path(__file__).parents[2] / ".venv-programs" / "bin"  # where tests/install-programs puts weed


class Service:
    """A process with its output in a file. Stopping it kills its whole tree, as a crash would."""

    def __init__(self, command, log, **options):
        self.command, self.log, self._options = [str(each) for each in command], Path(log), options
        self.process = None

    def start(self):
        with self.log.open("ab") as output:
            self.process = subprocess.Popen(
                self.command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **self._options
            )
        return self

    def stop(self):
        if self.process and self.process.poll() is None:
            kill_tree(self.process.pid)
            self.process.wait()

    def wait_until(self, condition, seconds=300):
        def ready():
            assert self.process.poll() is None, f"{self.command} ended:\n{self.log.read_text()[-4000:]}"
            return condition()

        return wait_for(ready, f"{self.log.stem} to start", seconds, every=0.2)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


def _postgres_program(name):
    return max(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), default=None) or program(name)


@contextmanager
def postgres(folder):
    """Yields the URL of an empty database."""
    # It refuses to run as root, and no other user may enter pytest's folders.
    user = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}
    port, password = free_port(), secrets.token_hex(8)
    with tempfile.TemporaryDirectory(prefix="postgres-") as home:
        Path(home, "password").write_text(password)
        for path in (home, f"{home}/password") if user else ():
            shutil.chown(path, "nobody")
        create = [_postgres_program("initdb"), "-D", "data", "-U", "airflow", "--pwfile", "password"]
        create += ["--auth", "password", "--encoding", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run(create, cwd=home, check=True, stdout=subprocess.DEVNULL, **user)
        command = [_postgres_program("postgres"), "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", "", "-F"]
        with Service(command, folder / "postgres.log", cwd=home, **user) as server:
            server.wait_until(lambda: "ready to accept connections" in server.log.read_text())
            yield f"postgresql://airflow:{password}@127.0.0.1:{port}/postgres"
            server.process.send_signal(3)  # SIGQUIT: unlike a kill, it frees the shared memory
            server.process.wait()


@contextmanager
def redis(folder):
    """Yields its URL."""
    port, password = free_port(), secrets.token_hex(8)
    command = [program("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with Service([*command, "--requirepass", password], folder / "redis.log", cwd=folder) as server:
        server.wait_until(lambda: listening(port))
        yield f"redis://:{password}@127.0.0.1:{port}/0"


def _spare_ports(count):
    """Below the range that the kernel hands out, since a server that binds late could lose one of those."""
    ports = set()
    while len(ports) < count:
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port := 10_000 + secrets.randbelow(20_000)))
            ports.add(port)
    return list(ports)


@contextmanager
def s3(folder, bucket, users=("edgebench",)):
    """SeaweedFS. Yields the options of a boto3 client for the first user; all have the same secret key."""
    import boto3

    weed = shutil.which("weed", path=f"{PROGRAMS}:{os.environ['PATH']}")
    if not weed:
        pytest.skip("SeaweedFS is not installed; run tests/install-programs weed")
    secret, home = secrets.token_hex(16), Path(tempfile.mkdtemp(prefix="s3-", dir=folder))
    identities = [
        {"name": user, "credentials": [{"accessKey": user, "secretKey": secret}], "actions": ["Admin"]}
        for user in users
    ]
    (home / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, _spare_ports(len(names)), strict=True))
    command = [weed, "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-master.peers=none", "-volume.minFreeSpace=0", "-s3", "-s3.config=s3.json"]
    command += ["-s3.port.iceberg=0", *(f"-{name}={port}" for name, port in ports.items())]
    settings = {key: value for key, value in os.environ.items() if not key.startswith("AWS_")}
    try:
        with Service(command, folder / "s3.log", cwd=home, env=settings) as server:
            server.wait_until(lambda: listening(ports["s3.port"]))
            options = {"endpoint_url": f"http://127.0.0.1:{ports['s3.port']}", "region_name": "us-east-1"}
            options |= {"aws_access_key_id": users[0], "aws_secret_access_key": secret}
            boto3.client("s3", **options).create_bucket(Bucket=bucket)
            yield options
    finally:
        for port in ports.values():  # it has no option to put these elsewhere
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink()
