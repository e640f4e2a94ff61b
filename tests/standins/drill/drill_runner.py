"""A job that a test can hold, count and crash. It stands where a runtime's runner would."""

import hashlib
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

from .blobs import file_hash


def run(task, args):
    control = Path(args["control"])

    def note(word):
        with open(control / "events", "a") as events:
            events.write(f"{word} {task.log.parent.name}\n")

    if args["children"]:
        subprocess.Popen(["sleep", "900"], start_new_session=True)  # a daemon leaves the process group
        bare = subprocess.Popen(["/bin/sleep", "900"], env={})  # and this one drops the job's marker
        (control / "bare.pid").write_text(str(bare.pid))
    note("start")
    task.say(f"drilling {args['text']}")
    if args["signal"]:
        task.call("drill_runner:die", args["signal"])
    waiting = 'while [ -e "$0" ]; do sleep 0.1; done; sleep "$1"'
    with task.spawn(["sh", "-c", waiting, str(control / "hold"), str(args["seconds"])], None) as process:
        process.wait()
    (task.out / "output").write_bytes(hashlib.shake_128(b"drill").digest(args["output_bytes"]))
    note("end")
    return {"hashes": [file_hash(task.file(ref)) for ref in args["refs"]], "text": args["text"]}


def die(number):
    print("its last words", file=sys.stderr, flush=True)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.kill(os.getpid(), number)
    time.sleep(60)
