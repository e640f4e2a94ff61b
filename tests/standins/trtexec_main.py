"""The stand-in trtexec's entry point: arguments, banner, device and closing line."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import trtexec_build
import trtexec_flags
import trtexec_infer


class FailedError(Exception):
    pass


class Program:
    def __init__(self, folder, arguments):
        self.settings = json.loads((folder / "trtexec.json").read_text())
        self.version = tuple(map(int, self.settings["version"].split(".")))
        self.fault = self.settings["fault"]
        self.arguments = arguments
        self.flags, self.plugins, self.unknown = trtexec_flags.parse(arguments, self.version)

    def info(self, text):
        print(time.strftime("[%m/%d/%Y-%H:%M:%S]"), "[I]", text, flush=True)

    def warn(self, text, level="[W]"):
        print(time.strftime("[%m/%d/%Y-%H:%M:%S]"), level, text, file=sys.stderr, flush=True)

    def fail(self, *messages):
        for message in messages:
            self.warn(message, "[E]")
        raise FailedError

    def banner(self, word):
        major, minor, patch = self.version
        number = major * (10000 if major >= 10 else 1000) + minor * 100 + patch
        build = " [b11]" if self.version >= (10, 4) else ""
        command = " ".join(["trtexec", *self.arguments])
        print(f"&&&& {word} TensorRT.trtexec [TensorRT v{number}]{build} # {command}", flush=True)

    def run(self):
        if self.unknown:
            self.fail(*(f"Unknown option: {each}" for each in self.unknown))
        if "onnx" not in self.flags and "loadEngine" not in self.flags:
            self.fail("Model missing or format not recognized")
        self.info("=== Device Information ===")
        if self.fault == "no_gpu":
            print("Cuda failure: no CUDA-capable device is detected", file=sys.stderr, flush=True)
            os._exit(1)
        self.info(f"Selected Device: {self.settings['gpu']}")
        self.info(f"Compute Capability: {self.settings['compute_capability']}")
        for plugin in self.plugins:
            self.info(f"Loading supplied plugin library: {plugin}")
            if not Path(plugin).is_file():
                self.fail(f"Uncaught exception detected: Unable to open library: {plugin}")
        if self.fault == "killed" and "onnx" in self.flags:
            os.kill(os.getpid(), signal.SIGKILL)
        engine = trtexec_build.build(self) if "onnx" in self.flags else trtexec_build.load(self)
        if "exportLayerInfo" in self.flags:
            Path(self.flags["exportLayerInfo"]).write_text(trtexec_build.layer_info(self, engine))
        if "skipInference" not in self.flags and "buildOnly" not in self.flags:
            trtexec_infer.infer(self, engine)


def main():
    folder, arguments = Path(sys.argv[1]), sys.argv[2:]
    with open(folder / "calls.jsonl", "a") as calls:
        print(json.dumps(arguments), file=calls)
    program = Program(folder, arguments)
    program.banner("RUNNING")
    if "--help" in arguments:
        print("=== Model Options ===")
        return 0
    try:
        program.run()
    except FailedError:
        program.banner("FAILED")
        return 1
    program.banner("PASSED")
    return 0


if __name__ == "__main__":
    sys.exit(main())
