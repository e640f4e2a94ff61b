"""A real OpenSSH server on loopback, for one test or one session."""

import fcntl
import getpass
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import quote, urlencode

import psutil

SBIN = f"{os.environ['PATH']}:/usr/sbin:/usr/local/sbin:/usr/lib/dropbear"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, what, seconds=60, every=0.05):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up after {seconds} s waiting for {what}"
        time.sleep(every)
    return value


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def program(name):
    found = shutil.which(name, path=SBIN)
    assert found, f"{name} is not installed; `make test` and `make test-system` install it"
    return found


def make_key(path, passphrase=""):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", passphrase, "-f", path], check=True)
    return " ".join(Path(f"{path}.pub").read_text().split()[:2])


def privilege_separation_folder():
    """As root, sshd needs this empty folder, which its service would make at each boot."""
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)


def kill_tree(pid, spare_jobs=False):
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(pid)
        parent.suspend()  # or it could start another child meanwhile
        for process in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                if not (spare_jobs and "EDGEBENCH_JOB" in process.environ()):
                    process.kill()


class Sshd:
    def __init__(self, folder, config=""):
        self.environment = None
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.port = free_port()
        self.user = getpass.getuser()
        self.key_file = self.folder / "client_key"
        self.log = self.folder / "sshd.log"
        self.host_key = make_key(self.folder / "host_key")
        (self.folder / "authorized_keys").write_text(make_key(self.key_file) + "\n")
        threads = os.environ.get("OPENBLAS_NUM_THREADS")  # tests set it, and benchmarks do not
        blas = f" OPENBLAS_NUM_THREADS={threads}" if threads else ""
        # The first value of a keyword wins, so the test's own lines go first. For MaxStartups the last does.
        (self.folder / "config").write_text(
            f"MaxStartups 200\n{config}\nListenAddress 127.0.0.1:{self.port}\n"
            f"HostKey {self.folder}/host_key\nAuthorizedKeysFile {self.folder}/authorized_keys\n"
            "PidFile none\nStrictModes no\nUsePAM no\n"
            "PasswordAuthentication no\nKbdInteractiveAuthentication no\n"
            # An empty home keeps the developer's own login scripts, and their time, out of the tests.
            f"SetEnv HOME={self.folder} ORT_DISABLE_TELEMETRY=1 AWS_EC2_METADATA_DISABLED=true{blas}\n"
        )

    def command(self):
        privilege_separation_folder()
        return [program("sshd"), "-D", "-f", self.folder / "config", "-E", self.log]

    def start(self):
        self.process = subprocess.Popen(self.command(), stdin=subprocess.DEVNULL, env=self.environment)
        wait_for(lambda: listening(self.port), "the SSH server")
        return self

    def stop(self, spare_jobs=False):
        kill_tree(self.process.pid, spare_jobs)
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    def with_account(self, shell="/bin/sh", password=None):
        """Serve the user ``board``, who exists only in this server's own passwd, through nss_wrapper."""
        library = next(Path("/usr/lib").glob("*/libnss_wrapper.so"), None)
        assert library, "libnss-wrapper is not installed; `make test` installs it"
        hashing = ["openssl", "passwd", "-6", "-stdin"]
        hashed = subprocess.check_output(hashing, input=password, text=True).strip() if password else "*"
        self.user = "board"
        (self.folder / "passwd").write_text(
            f"board:{hashed}:{os.getuid()}:{os.getgid()}::{self.folder}:{shell}\n"
            "sshd:*:65534:65534::/run/sshd:/usr/sbin/nologin\n"
        )
        (self.folder / "group").write_text(f"board:x:{os.getgid()}:\n")
        files = {f"NSS_WRAPPER_{name.upper()}": str(self.folder / name) for name in ("passwd", "group")}
        self.environment = {**os.environ, **files, "LD_PRELOAD": str(library)}
        return self

    def logins(self):
        return self.log.read_text().count("Accepted ")

    def device(self, work_dir, **extras):
        return Board(self, Path(work_dir), **extras)


class Dropbear(Sshd):
    """The small server of many boards. It has no SFTP."""

    def __init__(self, folder, password=None):
        super().__init__(folder)
        self.with_account(password=password)
        self.folder.chmod(0o700)
        (self.folder / ".ssh").mkdir(mode=0o700)
        shutil.copy(self.folder / "authorized_keys", self.folder / ".ssh")
        (self.folder / ".ssh" / "authorized_keys").chmod(0o600)
        convert = [program("dropbearconvert"), "openssh", "dropbear", "host_key", "dropbear_key"]
        subprocess.run(convert, cwd=self.folder, check=True, capture_output=True)

    def command(self):
        files = ["-r", self.folder / "dropbear_key", "-P", self.folder / "pid"]
        return [program("dropbear"), "-F", "-E", "-p", f"127.0.0.1:{self.port}", *files]


class Board:
    """One device on a server: a work folder of its own, as a URL or as an Airflow connection."""

    def __init__(self, server, work_dir, port=None, user=None, password=None, **extras):
        self.server, self.work_dir = server, work_dir
        self.port, self.user, self.password = port or server.port, user or server.user, password
        given = {"key_file": server.key_file, "host_key": server.host_key, "python": sys.executable}
        given |= {"work_dir": work_dir, **extras}
        self.extras = {key: str(value) for key, value in given.items() if value is not None}

    @property
    def url(self):
        password = f":{quote(self.password, safe='')}" if self.password else ""
        return f"ssh://{self.user}{password}@127.0.0.1:{self.port}?{urlencode(self.extras, quote_via=quote)}"

    def connection(self, conn_id):
        """The environment variable that defines it."""
        fields = {"conn_type": "ssh", "host": "127.0.0.1", "port": self.port, "login": self.user}
        fields |= {"password": self.password, "extra": self.extras}
        return {f"AIRFLOW_CONN_{conn_id.upper()}": json.dumps(fields)}

    @contextmanager
    def busy(self):
        """Holds the device's lock, so that even a short job cannot finish before its task defers."""
        self.work_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(self.work_dir / "lock", "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def jobs(self):
        return sorted(path.name for path in self.work_dir.glob("jobs/*"))

    def processes(self):
        """Everything that this device's jobs have running."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if "EDGEBENCH_JOB" in process.environ() and Path(process.cwd()).is_relative_to(self.work_dir):
                    found.append(process)
        return found
