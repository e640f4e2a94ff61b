"""The toy runtime on the device. Its relative imports are those of its place in the agent."""

from pathlib import Path

from ...batches import Batches, write_batches
from ...measure.hardware import module_fingerprint


def fingerprint(settings):
    return module_fingerprint("onnx")


def probe(settings):
    import onnx

    return {"version": onnx.__version__}


def _evaluator(subject):
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(subject["model"])


def prepare(subject):
    return Batches(Path(subject["inputs"]))[0]


def open_session(subject, feed):
    evaluator = _evaluator(subject)
    return lambda: evaluator.run(None, feed)


def layers(task, subject):
    return task.call("drivers.toy.driver:list_nodes", subject)


def list_nodes(subject):
    import onnx

    return [{"name": node.name, "op_type": node.op_type} for node in onnx.load(subject["model"]).graph.node]


def invoke(task, subject):
    task.call("drivers.toy.driver:write_outputs", task.resolve(subject), str(task.out / "outputs.npz"))
    return {}


def write_outputs(subject, path):
    evaluator = _evaluator(subject)
    outputs = (
        dict(zip(evaluator.output_names, evaluator.run(None, feed), strict=True))
        for feed in Batches(Path(subject["inputs"]))
    )
    write_batches(Path(path), outputs)
