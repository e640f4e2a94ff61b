# Written by `make reference`. Change the steps' fields, not this file.

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from airflow.sdk import XComArg

from airflow_edge_provider.operators.base import DeviceOperator, RemoteOperator, StepOperator

__all__ = [
    "AiHubCompileOperator",
    "AiHubProfileOperator",
    "BisectOperator",
    "CompareOperator",
    "DeviceFarmProfileOperator",
    "ExportOnnxOperator",
    "FleetReportOperator",
    "GenaiCompileOperator",
    "GetOperator",
    "InvokeOperator",
    "OptimizeOnnxOperator",
    "OrtQuantizeOperator",
    "ProfileOperator",
    "PromoteOperator",
    "RegressionGateOperator",
    "SweepOperator",
    "TfliteCompileOperator",
    "TrtexecCompileOperator",
]

class AiHubCompileOperator(RemoteOperator):
    """Compile an ONNX model to TFLite on AI Hub, and check it on the worker. Returns an ``artifact`` record.

    The model and its data are uploaded to Qualcomm. ``lock_timeout_s`` caps the wait in AI Hub's queue.

    :param ai_hub: The exact name, as in edgebench list-devices --ai-hub.
    :param ai_hub_os: The version of its OS. Default: the device's oldest.
    :param ai_hub_conn_id: An Airflow generic connection whose password is the token. Default: the client's
        client.ini, on workers and the triggerer.
    :param ai_hub_options: Further flags for AI Hub's compile job, such as --quantize_io.
    :param ai_hub_quantize_options: Flags for AI Hub's quantize job of int8.
    :param model: An ONNX model: a task's output, a path or URL, a record id, or latest.
    :param precision: Of the weights and layers. Inputs and outputs stay float32. Default: fp16.
    :param calibration: Samples that set the ranges for int8.
    :param validation: Samples for the accuracy check. Default: from calibration, or else random.
    :param shapes: Sizes for dynamic inputs. The file's shapes are fixed, which delegates need. Default:
        those of the data, at batch 1.
    :param batch_axes: The axis that counts samples, or none, by input or output name. Default: inferred.
        Not for genai.
    :param preprocess: For images, audio and text: imagenet, torchvision, yolo, a Hugging Face model id or
        folder, a mapping, or package.module:function. Not for genai.
    :param labels: For images: a COCO .json, an Ultralytics data.yaml, a folder of YOLO .txt files or of
        masks. For audio: a table of transcripts or classes. Or none. Not for genai.
    :param classes: The model's classes in order: a list, a text file with one on each line, an Ultralytics
        data.yaml, or a speech recognizer's vocab.json. Not for genai.
    :param max_samples: Use only this many of validation or inputs: a seeded sample, even across classes.
        Not for genai.
    :param text_column: The column of sentences. Default: text, sentence, sentence1 or query; for words,
        tokens or words.
    :param text_pair_column: The column of each pair's second text, or none. Default: text_pair or
        sentence2, or passage beside query. Not for genai.
    :param label_column: The column of labels. Default: label or relevance; for words, ner_tags or tags; for
        speech, transcription.
    :param min_agreement: Lowest agreement with the reference: in top classes, boxes, masks, words or
        neighbours. A language model has its own default. Default: 0.9.
    :param min_cosine: Lowest mean cosine similarity of an output. Default: 0.99, but none where top
        classes, objects or masks are compared. Not for genai.
    :param max_relative_error: Highest relative error of an output. Default: follows min_cosine (0.21). Not
        for genai.
    :param max_accuracy_drop: Largest fall in real accuracy, or rise in word error rate, where there are
        labels or a metric. Default: 0.02.
    :param metric: A function(outputs, labels), or its package.module:function; higher is better. Not for
        genai.
    :param model_task: What the outputs mean; with values, they are judged as plain numbers. Default:
        inferred. Not for genai.
    :param decode: A detector's layout: yolo, yolox, detr, rtdetr, ssd, boxes, a mapping that states its
        head, or package.module:function. Default: inferred. Not for genai.
    :param deferrable: Wait in the triggerer, holding no worker slot. ``local`` never defers.
    :param lock_timeout_s: How long the job may wait for the device. Default: two hours.
    :param project: The project in the store. Default: ``[edgebench] project``.
    :param store: A folder or object-store URL. Default: ``[edgebench] store``.
    :param store_conn_id: The connection with the store's credentials. Default: ``[edgebench]
        store_conn_id``.
    :param name: A name for the record. An export's also names the model.
    :param tags: Keys and values to find the record by.
    :param commit: The model's commit. Default: its repository's, or else the version of the DAG's bundle.
    :param check: Keep the records apart from the project's history, to judge a change before it is merged.
    :param timeout_s: The job's deadline, counted from when it has the device to itself.
    """

    def __init__(
        self,
        *,
        ai_hub: str | XComArg,
        ai_hub_os: str | XComArg | None = None,
        ai_hub_conn_id: str | XComArg | None = None,
        ai_hub_options: str | XComArg | None = None,
        ai_hub_quantize_options: str | XComArg | None = None,
        model: Any,
        precision: Literal["fp32", "fp16", "int8"] | str | XComArg | None = "fp16",
        calibration: Any = None,
        validation: Any = None,
        shapes: Mapping[str, Any] | str | XComArg | None = None,
        batch_axes: Mapping[str, Any] | None = None,
        preprocess: Any = None,
        labels: Any = None,
        classes: Any = None,
        max_samples: int | None = None,
        text_column: str | None = None,
        text_pair_column: str | None = None,
        label_column: str | None = None,
        min_agreement: float | None = 0.9,
        min_cosine: float | None = None,
        max_relative_error: float | None = None,
        max_accuracy_drop: float | None = 0.02,
        metric: str | Callable[..., Any] | None = None,
        model_task: Literal[
            "classification",
            "detection",
            "pose",
            "instance_segmentation",
            "oriented_detection",
            "segmentation",
            "embedding",
            "ranking",
            "token_classification",
            "regression",
            "ctc",
            "values",
        ]
        | None = None,
        decode: str | Mapping[str, Any] | Callable[..., Any] | None = None,
        deferrable: bool = ...,
        lock_timeout_s: float | None = None,
        project: str | None = None,
        store: str | None = None,
        store_conn_id: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        commit: str | None = None,
        check: bool = False,
        timeout_s: float | None = None,
        **kwargs: Any,
    ) -> None: ...

class AiHubProfileOperator(RemoteOperator):
    """Profile a ``.tflite`` model on one of AI Hub's devices. Returns a ``profile`` record.

    The model and its data are uploaded to Qualcomm. ``target`` is ``npu`` by default.

    :param ai_hub: The exact name, as in edgebench list-devices --ai-hub.
    :param ai_hub_os: The version of its OS. Default: the device's oldest.
    :param ai_hub_conn_id: An Airflow generic connection whose password is the token. Default: the client's
        client.ini, on workers and the triggerer.
    :param model: A task's output, a path or URL, a record id, or latest.
    :param baseline: A model to measure beside it. The record's comparison then holds the verdict.
    :param duration_s: Then keep it running for this many seconds, as a sustained run.
    :param rate_hz: Frames a second during duration_s; late ones are counted. Default: flat out.
    :param layers: Also time each layer, in a separate pass. Default: true.
    :param compare_budget_s: When an unclear comparison gives up. Default: 45 s, or longer for a slow model.
    :param inputs: Data whose first sample is timed. Default: seeded random values.
    :param runs: Timed runs in each process. Default: about 340, within 0.3 to 2 s, and at least 10.
    :param min_runs: The fewest timed runs in all: p90 needs 100, and p99 1,000.
    :param processes: Fresh processes. Default: 3; with a baseline, until the verdict is clear.
    :param threshold: The smallest change that counts, as a fraction. Default: 0.02.
    :param settle_s: The longest wait for a hot or busy device. Default: 30.
    :param energy: Also measure energy, in a separate pass, where there is a sensor. Default: true.
    :param runtime: Which runtime runs the model. Default: its format's own.
    :param target: cpu, gpu, igpu or npu; or an execution provider or delegate by name.
    :param target_options: Options of that provider or delegate. Only for onnxruntime, litert.
    :param threads: CPU threads. Default: one per physical core, or 4 on a phone. Only for onnxruntime,
        litert, genai.
    :param cores: Pin it to these CPUs: big, little, or numbers such as 4-7.
    :param shapes: Sizes for inputs with dynamic dimensions. Default: a batch of 1. Not for genai.
    :param custom_ops: Libraries of custom operators, as paths or URLs. Only for onnxruntime.
    :param streams: Also measure throughput on this many streams. Only for tensorrt.
    :param tensorrt_version: Which install to use, such as 10.3. Only for tensorrt.
    :param prompt_tokens: The length of the timed prompt. Default: 128. Only for genai.
    :param new_tokens: How many tokens one run generates. Default: 64. Only for genai.
    :param batch_axes: The axis that counts samples, or none, by input or output name. Default: inferred.
        Not for genai.
    :param preprocess: For images, audio and text: imagenet, torchvision, yolo, a Hugging Face model id or
        folder, a mapping, or package.module:function. Not for genai.
    :param labels: For images: a COCO .json, an Ultralytics data.yaml, a folder of YOLO .txt files or of
        masks. For audio: a table of transcripts or classes. Or none. Not for genai.
    :param classes: The model's classes in order: a list, a text file with one on each line, an Ultralytics
        data.yaml, or a speech recognizer's vocab.json. Not for genai.
    :param max_samples: Use only this many of validation or inputs: a seeded sample, even across classes.
        Not for genai.
    :param text_column: The column of sentences. Default: text, sentence, sentence1 or query; for words,
        tokens or words.
    :param text_pair_column: The column of each pair's second text, or none. Default: text_pair or
        sentence2, or passage beside query. Not for genai.
    :param label_column: The column of labels. Default: label or relevance; for words, ner_tags or tags; for
        speech, transcription.
    :param deferrable: Wait in the triggerer, holding no worker slot. ``local`` never defers.
    :param lock_timeout_s: How long the job may wait for the device. Default: two hours.
    :param project: The project in the store. Default: ``[edgebench] project``.
    :param store: A folder or object-store URL. Default: ``[edgebench] store``.
    :param store_conn_id: The connection with the store's credentials. Default: ``[edgebench]
        store_conn_id``.
    :param name: A name for the record. An export's also names the model.
    :param tags: Keys and values to find the record by.
    :param commit: The model's commit. Default: its repository's, or else the version of the DAG's bundle.
    :param check: Keep the records apart from the project's history, to judge a change before it is merged.
    :param timeout_s: The job's deadline, counted from when it has the device to itself.
    """

    def __init__(
        self,
        *,
        ai_hub: str | XComArg,
        ai_hub_os: str | XComArg | None = None,
        ai_hub_conn_id: str | XComArg | None = None,
        model: Any,
        baseline: Any = None,
        duration_s: float | None = None,
        rate_hz: float | None = None,
        layers: bool | None = True,
        compare_budget_s: float | None = None,
        inputs: Any = None,
        runs: int | None = None,
        min_runs: int | None = None,
        processes: int | None = None,
        threshold: float | None = 0.02,
        settle_s: float | None = 30,
        energy: bool | None = True,
        runtime: str | None = None,
        target: str | XComArg | None = None,
        target_options: Mapping[str, Any] | None = None,
        threads: int | None = None,
        cores: str | None = None,
        shapes: Mapping[str, Any] | str | XComArg | None = None,
        custom_ops: Any = None,
        streams: int | None = None,
        tensorrt_version: str | None = None,
        prompt_tokens: int | None = None,
        new_tokens: int | None = None,
        batch_axes: Mapping[str, Any] | None = None,
        preprocess: Any = None,
        labels: Any = None,
        classes: Any = None,
        max_samples: int | None = None,
        text_column: str | None = None,
        text_pair_column: str | None = None,
        label_column: str | None = None,
        deferrable: bool = ...,
        lock_timeout_s: float | None = None,
        project: str | None = None,
        store: str | None = None,
        store_conn_id: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        commit: str | None = None,
        check: bool = False,
        timeout_s: float | None = None,
        **kwargs: Any,
    ) -> None: ...

class BisectOperator(DeviceOperator):
    """Find the first slower or less accurate model of a series. Returns a ``bisection`` record.

    It succeeds whatever it finds.

    :param models: Tasks' outputs, paths, URLs or record ids in order, from good to bad.
    :param cell: Instead: the models that MODEL/DEVICE/VARIANT ran each night. An operator needs its device
        too.
    :param find: What to look for. Default: slower.
    :param validation: For less_accurate: the data, with its labels.
    :param reference: For less_accurate: an ONNX model to check all against. Default: each one's source.
    :param layers: Also time each layer, in a separate pass. Default: true.
    :param compare_budget_s: When an unclear comparison gives up. Default: 45 s, or longer for a slow model.
    :param inputs: Data whose first sample is timed. Default: seeded random values.
    :param runs: Timed runs in each process. Default: about 340, within 0.3 to 2 s, and at least 10.
    :param min_runs: The fewest timed runs in all: p90 needs 100, and p99 1,000.
    :param processes: Fresh processes. Default: 3; with a baseline, until the verdict is clear.
    :param threshold: The smallest change that counts, as a fraction. Default: 0.02.
    :param settle_s: The longest wait for a hot or busy device. Default: 30.
    :param energy: Also measure energy, in a separate pass, where there is a sensor. Default: true.
    :param runtime: Which runtime runs the model. Default: its format's own.
    :param target: cpu, gpu, igpu or npu; or an execution provider or delegate by name.
    :param target_options: Options of that provider or delegate. Only for onnxruntime, litert.
    :param threads: CPU threads. Default: one per physical core, or 4 on a phone. Only for onnxruntime,
        litert, genai.
    :param cores: Pin it to these CPUs: big, little, or numbers such as 4-7.
    :param shapes: Sizes for inputs with dynamic dimensions. Default: a batch of 1. Not for genai.
    :param custom_ops: Libraries of custom operators, as paths or URLs. Only for onnxruntime.
    :param streams: Also measure throughput on this many streams. Only for tensorrt.
    :param tensorrt_version: Which install to use, such as 10.3. Only for tensorrt.
    :param prompt_tokens: The length of the timed prompt. Default: 128. Only for genai.
    :param new_tokens: How many tokens one run generates. Default: 64. Only for genai.
    :param batch_axes: The axis that counts samples, or none, by input or output name. Default: inferred.
        Not for genai.
    :param preprocess: For images, audio and text: imagenet, torchvision, yolo, a Hugging Face model id or
        folder, a mapping, or package.module:function. Not for genai.
    :param labels: For images: a COCO .json, an Ultralytics data.yaml, a folder of YOLO .txt files or of
        masks. For audio: a table of transcripts or classes. Or none. Not for genai.
    :param classes: The model's classes in order: a list, a text file with one on each line, an Ultralytics
        data.yaml, or a speech recognizer's vocab.json. Not for genai.
    :param max_samples: Use only this many of validation or inputs: a seeded sample, even across classes.
        Not for genai.
    :param text_column: The column of sentences. Default: text, sentence, sentence1 or query; for words,
        tokens or words.
    :param text_pair_column: The column of each pair's second text, or none. Default: text_pair or
        sentence2, or passage beside query. Not for genai.
    :param label_column: The column of labels. Default: label or relevance; for words, ner_tags or tags; for
        speech, transcription.
    :param min_agreement: Lowest agreement with the reference: in top classes, boxes, masks, words or
        neighbours. A language model has its own default. Default: 0.9.
    :param min_cosine: Lowest mean cosine similarity of an output. Default: 0.99, but none where top
        classes, objects or masks are compared. Not for genai.
    :param max_relative_error: Highest relative error of an output. Default: follows min_cosine (0.21). Not
        for genai.
    :param max_accuracy_drop: Largest fall in real accuracy, or rise in word error rate, where there are
        labels or a metric. Default: 0.02.
    :param metric: A function(outputs, labels), or its package.module:function; higher is better. Not for
        genai.
    :param model_task: What the outputs mean; with values, they are judged as plain numbers. Default:
        inferred. Not for genai.
    :param decode: A detector's layout: yolo, yolox, detr, rtdetr, ssd, boxes, a mapping that states its
        head, or package.module:function. Default: inferred. Not for genai.
    :param device: ``"local"``, or the id of an Airflow ``ssh`` connection.
    :param deferrable: Wait in the triggerer, holding no worker slot. ``local`` never defers.
    :param lock_timeout_s: How long the job may wait for the device. Default: two hours.
    :param project: The project in the store. Default: ``[edgebench] project``.
    :param store: A folder or object-store URL. Default: ``[edgebench] store``.
    :param store_conn_id: The connection with the store's credentials. Default: ``[edgebench]
        store_conn_id``.
    :param name: A name for the record. An export's also names the model.
    :param tags: Keys and values to find the record by.
    :param commit: The model's commit. Default: its repository's, or else the version of the DAG's bundle.
    :param check: Keep the records apart from the project's history, to judge a change before it is merged.
    :param timeout_s: The job's deadline, counted from when it has the device to itself.
    """

    def __init__(
        self,
        *,
        models: Any = None,
        cell: str | XComArg | None = None,
        find: Literal["slower", "less_accurate"] | None = "slower",
        validation: Any = None,
        reference: Any = None,
        layers: bool | None = True,
        compare_budget_s: float | None = None,
        inputs: Any = None,
        runs: int | None = None,
        min_runs: int | None = None,
        processes: int | None = None,
        threshold: float | None = 0.02,
        settle_s: float | None = 30,
        energy: bool | None = True,
        runtime: str | None = None,
        target: str | XComArg | None = None,
        target_options: Mapping[str, Any] | None = None,
        threads: int | None = None,
        cores: str | None = None,
        shapes: Mapping[str, Any] | str | XComArg | None = None,
        custom_ops: Any = None,
        streams: int | None = None,
        tensorrt_version: str | None = None,
        prompt_tokens: int | None = None,
        new_tokens: int | None = None,
        batch_axes: Mapping[str, Any] | None = None,
        preprocess: Any = None,
        labels: Any = None,
        classes: Any = None,
        max_samples: int | None = None,
        text_column: str | None = None,
        text_pair_column: str | None = None,
        label_column: str | None = None,
        min_agreement: float | None = 0.9,
        min_cosine: float | None = None,
        max_relative_error: float | None = None,
        max_accuracy_drop: float | None = 0.02,
        metric: str | Callable[..., Any] | None = None,
        model_task: Literal[
            "classification",
            "detection",
            "pose",
            "instance_segmentation",
            "oriented_detection",
            "segmentation",
            "embedding",
            "ranking",
            "token_classification",
            "regression",
            "ctc",
            "values",
        ]
        | None = None,
        decode: str | Mapping[str, Any] | Callable[..., Any] | None = None,
        device: str = "local",
        deferrable: bool = ...,
        lock_timeout_s: float | None = None,
        project: str | None = None,
        store: str | None = None,
        store_conn_id: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        commit: str | None = None,
        check: bool = False,
        timeout_s: float | None = None,
        **kwargs: Any,
    ) -> None: ...

class CompareOperator(DeviceOperator):
    """Measure two models interleaved in one job. Returns a ``comparison`` record.

    :param baseline: The model to compare against: a task's output, a path or URL, or a record id.
    :param candidate: The model in question. It may have another format, or be the same file.
    :param baseline_options: Settings of the baseline alone: python, threads, target and so on.
    :param candidate_options: Settings of the candidate alone.
    :param fail_on: Store the result, then fail on slower, slower_tail, inconclusive or answers_changed.
    :param layers: Also time each layer, in a separate pass. Default: true.
    :param compare_budget_s: When an unclear comparison gives up. Default: 45 s, or longer for a slow model.
    :param inputs: Data whose first sample is timed. Default: seeded random values.
    :param runs: Timed runs in each process. Default: about 340, within 0.3 to 2 s, and at least 10.
    :param min_runs: The fewest timed runs in all: p90 needs 100, and p99 1,000.
    :param processes: Fresh processes. Default: 3; with a baseline, until the verdict is clear.
    :param threshold: The smallest change that counts, as a fraction. Default: 0.02.
    :param settle_s: The longest wait for a hot or busy device. Default: 30.
    :param energy: Also measure energy, in a separate pass, where there is a sensor. Default: true.
    :param runtime: Which runtime runs the model. Default: its format's own.
    :param target: cpu, gpu, igpu or npu; or an execution provider or delegate by name.
    :param target_options: Options of that provider or delegate. Only for onnxruntime, litert.
    :param threads: CPU threads. Default: one per physical core, or 4 on a phone. Only for onnxruntime,
        litert, genai.
    :param cores: Pin it to these CPUs: big, little, or numbers such as 4-7.
    :param shapes: Sizes for inputs with dynamic dimensions. Default: a batch of 1. Not for genai.
    :param custom_ops: Libraries of custom operators, as paths or URLs. Only for onnxruntime.
    :param streams: Also measure throughput on this many streams. Only for tensorrt.
    :param tensorrt_version: Which install to use, such as 10.3. Only for tensorrt.
    :param prompt_tokens: The length of the timed prompt. Default: 128. Only for genai.
    :param new_tokens: How many tokens one run generates. Default: 64. Only for genai.
    :param batch_axes: The axis that counts samples, or none, by input or output name. Default: inferred.
        Not for genai.
    :param preprocess: For images, audio and text: imagenet, torchvision, yolo, a Hugging Face model id or
        folder, a mapping, or package.module:function. Not for genai.
    :param labels: For images: a COCO .json, an Ultralytics data.yaml, a folder of YOLO .txt files or of
        masks. For audio: a table of transcripts or classes. Or none. Not for genai.
    :param classes: The model's classes in order: a list, a text file with one on each line, an Ultralytics
        data.yaml, or a speech recognizer's vocab.json. Not for genai.
    :param max_samples: Use only this many of validation or inputs: a seeded sample, even across classes.
        Not for genai.
    :param text_column: The column of sentences. Default: text, sentence, sentence1 or query; for words,
        tokens or words.
    :param text_pair_column: The column of each pair's second text, or none. Default: text_pair or
        sentence2, or passage beside query. Not for genai.
    :param label_column: The column of labels. Default: label or relevance; for words, ner_tags or tags; for
        speech, transcription.
    :param device: ``"local"``, or the id of an Airflow ``ssh`` connection.
    :param deferrable: Wait in the triggerer, holding no worker slot. ``local`` never defers.
    :param lock_timeout_s: How long the job may wait for the device. Default: two hours.
    :param project: The project in the store. Default: ``[edgebench] project``.
    :param store: A folder or object-store URL. Default: ``[edgebench] store``.
    :param store_conn_id: The connection with the store's credentials. Default: ``[edgebench]
        store_conn_id``.
    :param name: A name for the record. An export's also names the model.
    :param tags: Keys and values to find the record by.
    :param commit: The model's commit. Default: its repository's, or else the version of the DAG's bundle.
    :param check: Keep the records apart from the project's history, to judge a change before it is merged.
    :param timeout_s: The job's deadline, counted from when it has the device to itself.
    """

    def __init__(
        self,
        *,
        baseline: Any,
        candidate: Any,
        baseline_options: Mapping[str, Any] | str | XComArg | None = None,
        candidate_options: Mapping[str, Any] | str | XComArg | None = None,
        fail_on: Sequence[Any] | None = None,
        layers: bool | None = True,
        compare_budget_s: float | None = None,
        inputs: Any = None,
        runs: int | None = None,
        min_runs: int | None = None,
        processes: int | None = None,
        threshold: float | None = 0.02,
        settle_s: float | None = 30,
        energy: bool | None = True,
        runtime: str | None = None,
        target: str | XComArg | None = None,
        target_options: Mapping[str, Any] | None = None,
        threads: int | None = None,
        cores: str | None = None,
        shapes: Mapping[str, Any] | str | XComArg | None = None,
        custom_ops: Any = None,
        streams: int | None = None,
        tensorrt_version: str | None = None,
        prompt_tokens: int | None = None,
        new_tokens: int | None = None,
        batch_axes: Mapping[str, Any] | None = None,
        preprocess: Any = None,
        labels: Any = None,
        classes: Any = None,
        max_samples: int | None = None,
        text_column: str | None = None,
        text_pair_column: str | None = None,
        label_column: str | None = None,
        device: str = "local",
        deferrable: bool = ...,
        lock_timeout_s: float | None = None,
        project: str | None = None,
        store: str | None = None,
        store_conn_id: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        commit: str | None = None,
        check: bool = False,
        timeout_s: float | None = None,
        **kwargs: Any,
    ) -> None: ...

class DeviceFarmProfileOperator(RemoteOperator):
    """Profile a ``.tflite`` model on a phone, in your own AWS account. Returns a ``profile`` record.

    ``timeout_s`` caps the billed time, at ten minutes by default. ``lock_timeout_s`` caps the wait for a
    handset, which is free.

    :param phone: The exact name, as in edgebench list-devices --phones.
    :param os_version: The Android version. Default: the phone's oldest, which holds when AWS adds one.
    :param project_arn: The ARN of a Device Farm mobile project.
    :param aws_conn_id: An Airflow aws connection, which must exist and needs the aws extra. Default:
        boto3's own chain.
    :param benchmark_model: Path or URL of the classic benchmark_model, built for Android. Name a copy for a
        steady history. Default: the official nightly build.
    :param libraries: Paths or URLs of an external delegate and what it loads. Name the delegate by its file
        name in target_options, as library.
    :param test_host: The host that drives the phone. With default, AWS picks one for its Android. Default:
        default.
    :param billing_method: metered pays by the minute; unmetered uses the account's prepaid slots. Default:
        metered.
    :param model: A task's output, a path or URL, a record id, or latest.
    :param baseline: A model to measure beside it. The record's comparison then holds the verdict.
    :param duration_s: Then keep it running for this many seconds, as a sustained run.
    :param rate_hz: Frames a second during duration_s; late ones are counted. Default: flat out.
    :param layers: Also time each layer, in a separate pass. Default: true.
    :param compare_budget_s: When an unclear comparison gives up. Default: 45 s, or longer for a slow model.
    :param inputs: Data whose first sample is timed. Default: seeded random values.
    :param runs: Timed runs in each process. Default: about 340, within 0.3 to 2 s, and at least 10.
    :param min_runs: The fewest timed runs in all: p90 needs 100, and p99 1,000.
    :param processes: Fresh processes. Default: 3; with a baseline, until the verdict is clear.
    :param threshold: The smallest change that counts, as a fraction. Default: 0.02.
    :param settle_s: The longest wait for a hot or busy device. Default: 30.
    :param energy: Also measure energy, in a separate pass, where there is a sensor. Default: true.
    :param runtime: Which runtime runs the model. Default: its format's own.
    :param target: cpu, gpu, igpu or npu; or an execution provider or delegate by name.
    :param target_options: Options of that provider or delegate. Only for onnxruntime, litert.
    :param threads: CPU threads. Default: one per physical core, or 4 on a phone. Only for onnxruntime,
        litert, genai.
    :param cores: Pin it to these CPUs: big, little, or numbers such as 4-7.
    :param shapes: Sizes for inputs with dynamic dimensions. Default: a batch of 1. Not for genai.
    :param custom_ops: Libraries of custom operators, as paths or URLs. Only for onnxruntime.
    :param streams: Also measure throughput on this many streams. Only for tensorrt.
    :param tensorrt_version: Which install to use, such as 10.3. Only for tensorrt.
    :param prompt_tokens: The length of the timed prompt. Default: 128. Only for genai.
    :param new_tokens: How many tokens one run generates. Default: 64. Only for genai.
    :param batch_axes: The axis that counts samples, or none, by input or output name. Default: inferred.
        Not for genai.
    :param preprocess: For images, audio and text: imagenet, torchvision, yolo, a Hugging Face model id or
        folder, a mapping, or package.module:function. Not for genai.
    :param labels: For images: a COCO .json, an Ultralytics data.yaml, a folder of YOLO .txt files or of
        masks. For audio: a table of transcripts or classes. Or none. Not for genai.
    :param classes: The model's classes in order: a list, a text file with one on each line, an Ultralytics
        data.yaml, or a speech recognizer's vocab.json. Not for genai.
    :param max_samples: Use only this many of validation or inputs: a seeded sample, even across classes.
        Not for genai.
    :param text_column: The column of sentences. Default: text, sentence, sentence1 or query; for words,
        tokens or words.
    :param text_pair_column: The column of each pair's second text, or none. Default: text_pair or
        sentence2, or passage beside query. Not for genai.
    :param label_column: The column of labels. Default: label or relevance; for words, ner_tags or tags; for
        speech, transcription.
    :param deferrable: Wait in the triggerer, holding no worker slot. ``local`` never defers.
    :param lock_timeout_s: How long the job may wait for the device. Default: two hours.
    :param project: The project in the store. Default: ``[edgebench] project``.
    :param store: A folder or object-store URL. Default: ``[edgebench] store``.
    :param store_conn_id: The connection with the store's credentials. Default: ``[edgebench]
        store_conn_id``.
    :param name: A name for the record. An export's also names the model.
    :param tags: Keys and values to find the record by.
    :param commit: The model's commit. Default: its repository's, or else the version of the DAG's bundle.
    :param check: Keep the records apart from the project's history, to judge a change before it is merged.
    :param timeout_s: The job's deadline, counted from when it has the device to itself.
    """

    def __init__(
        self,
        *,
        phone: str | XComArg,
        os_version: str | XComArg | None = None,
        project_arn: str | XComArg,
        aws_conn_id: str | XComArg | None = None,
        benchmark_model: Any = None,
        libraries: Any = None,
        test_host: Literal["amazon_linux_2", "amazon_linux_2023", "default"]
        | str
        | XComArg
        | None = "default",
        billing_method: Literal["metered", "unmetered"] | str | XComArg | None = "metered",
        model: Any,
        baseline: Any = None,
        duration_s: float | None = None,
        rate_hz: float | None = None,
        layers: bool | None = True,
        compare_budget_s: float | None = None,
        inputs: Any = None,
        runs: int | None = None,
        min_runs: int | None = None,
        processes: int | None = None,
        threshold: float | None = 0.02,
        settle_s: float | None = 30,
        energy: bool | None = True,
        runtime: str | None = None,
        target: str | XComArg | None = None,
        target_options: Mapping[str, Any] | None = None,
        threads: int | None = None,
        cores: str | None = None,
        shapes: Mapping[str, Any] | str | XComArg | None = None,
        custom_ops: Any = None,
        streams: int | None = None,
        tensorrt_version: str | None = None,
        prompt_tokens: int | None = None,
        new_tokens: int | None = None,
        batch_axes: Mapping[str, Any] | None = None,
        preprocess: Any = None,
        labels: Any = None,
        classes: Any = None,
        max_samples: int | None = None,
        text_column: str | None = None,
        text_pair_column: str | None = None,
        label_column: str | None = None,
        deferrable: bool = ...,
        lock_timeout_s: float | None = None,
        project: str | None = None,
        store: str | None = None,
        store_conn_id: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        commit: str | None = None,
        check: bool = False,
        timeout_s: float | None = None,
        **kwargs: Any,
    ) -> None: ...

class ExportOnnxOperator(StepOperator):
    """Export a model to ONNX and check every output against the source. Returns an ``artifact`` record.

    :param model: package.module:function; a .pt2, .keras, .h5 or .onnx file; a SavedModel; a Hugging Face
        model id or folder; or a .tflite file, which is taken as it is.
    :param model_factory: In place of model: a function that returns a PyTorch or Keras model, or (model,
        example inputs). It is called in the task.
    :param inputs: Samples to export and check with. Default: the function's example, or random.
    :param shapes: Input shapes: the example's, or sizes for dynamic dimensions.
    :param opset: The result has exactly this opset, or the export fails. Default: 17, but an ONNX file
        keeps its own.
    :param tolerance: Allowed difference, absolute plus relative. Default: 0.001, or 0.02 for float16.
    :param python: Python 3.10 or later with torch, onnx and onnxscript, or with tensorflow and tf2onnx. It
        does not need this package. Default: this interpreter.
    :param dynamic_axes: Such as {"ids": {"0": "batch", "1": "tokens"}}; {} for none. Default: the batch,
        and axes on which the samples differ.
    :param input_names: Names for the inputs, in order. Default: the model's argument names.
    :param output_names: Names for the outputs, in order. Default: the keys of the model's result.
    :param external_weights: Keep the weights in model.onnx.data, as is always done past 1,800 MiB. That
        file is part of the artifact and of its hash. Default: false.
    :param compare_speed: Also time the source framework against ONNX Runtime. Default: false.
    :param custom_ops: Libraries of custom operators that the model needs, as paths or URLs.
    :param batch_axes: The axis that counts samples, or none, by input or output name. Default: inferred.
        Not for genai.
    :param preprocess: For images, audio and text: imagenet, torchvision, yolo, a Hugging Face model id or
        folder, a mapping, or package.module:function. Not for genai.
    :param labels: For images: a COCO .json, an Ultralytics data.yaml, a folder of YOLO .txt files or of
        masks. For audio: a table of transcripts or classes. Or none. Not for genai.
    :param classes: The model's classes in order: a list, a text file with one on each line, an Ultralytics
        data.yaml, or a speech recognizer's vocab.json. Not for genai.
    :param max_samples: Use only this many of validation or inputs: a seeded sample, even across classes.
        Not for genai.
    :param text_column: The column of sentences. Default: text, sentence, sentence1 or query; for words,
        tokens or words.
    :param text_pair_column: The column of each pair's second text, or none. Default: text_pair or
        sentence2, or passage beside query. Not for genai.
    :param label_column: The column of labels. Default: label or relevance; for words, ner_tags or tags; for
        speech, transcription.
    :param project: The project in the store. Default: ``[edgebench] project``.
    :param store: A folder or object-store URL. Default: ``[edgebench] store``.
    :param store_conn_id: The connection with the store's credentials. Default: ``[edgebench]
        store_conn_id``.
    :param name: A name for the record. An export's also names the model.
    :param tags: Keys and values to find the record by.
    :param commit: The model's commit. Default: its repository's, or else the version of the DAG's bundle.
    :param check: Keep the records apart from the project's history, to judge a change before it is merged.
    :param timeout_s: The job's deadline, counted from when it has the device to itself.
    """

    def __init__(
        self,
        *,
        model: Any = None,
        model_factory: Callable[..., Any] | None = None,
        inputs: Any = None,
        shapes: Mapping[str, Any] | str | XComArg | None = None,
        opset: int | None = None,
        tolerance: float | None = None,
        python: Any = None,
        dynamic_axes: Mapping[str, Any] | None = None,
        input_names: Sequence[Any] | None = None,
        output_names: Sequence[Any] | None = None,
        external_weights: bool | None = False,
        compare_speed: bool | None = False,
        custom_ops: Any = None,
        batch_axes: Mapping[str, Any] | None = None,
        preprocess: Any = None,
        labels: Any = None,
        classes: Any = None,
        max_samples: int | None = None,
        text_column: str | None = None,
        text_pair_column: str | None = None,
        label_column: str | None = None,
        project: str | None = None,
        store: str | None = None,
        store_conn_id: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        commit: str | None = None,
        check: bool = False,
        timeout_s: float | None = None,
        **kwargs: Any,
    ) -> None: ...

class FleetReportOperator(StepOperator):
    """Report on the fleet cells, profiles and comparisons upstream. Returns a ``night`` record.

    It runs whatever became of them, and succeeds even for a bad night: follow it with a
    ``RegressionGateOperator``, or the run is green.

    :param mlflow_experiment: Also log the night to this MLflow experiment.
    :param report_samples: Put the pictures and text that changed most into the HTML report, which travels
        beyond Airflow's login. Default: false.
    :param severity: What a kind of finding counts as, as in {"inconclusive": "error"}.
    :param trigger_rule: Airflow's. With another, a night with a failed task may get no report.
    :param project: The project in the store. Default: ``[edgebench] project``.
    :param store: A folder or object-store URL. Default: ``[edgebench] store``.
    :param store_conn_id: The connection with the store's credentials. Default: ``[edgebench]
        store_conn_id``.
    :param name: A name for the record. An export's also names the model.
    :param tags: Keys and values to find the record by.
    :param commit: The model's commit. Default: its repository's, or else the version of the DAG's bundle.
    :param check: Keep the records apart from the project's history, to judge a change before it is merged.
    :param timeout_s: The job's deadline, counted from when it has the device to itself.
    """

    def __init__(
        self,
        *,
        mlflow_experiment: str | None = None,
        report_samples: bool | None = False,
        severity: Mapping[str, Any] | None = None,
        trigger_rule: str = "all_done",
        project: str | None = None,
        store: str | None = None,
        store_conn_id: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        commit: str | None = None,
        check: bool = False,
        timeout_s: float | None = None,
        **kwargs: Any,
    ) -> None: ...

class GenaiCompileOperator(StepOperator):
    """Build a language model on the worker, and check INT4 against FP32. Returns an ``artifact`` record.

    :param model: A Hugging Face id, or the path or URL of a checkpoint's folder. A folder with a
        genai_config.json is taken as it is.
    :param precision: FP32 is always built too, as the reference. Default: int4, or a ready folder's own.
    :param revision: A branch, tag or commit of the id; details.revision records the commit. Give a commit
        to work offline. Default: main.
    :param trust_remote_code: Let the builder run the Python code of the model. Default: false.
    :param builder_options: The model builder's extra options for int4, such as block_size=16. With
        algo_config, the builder's rounding is kept.
    :param calibration: Typical text, on which int4's weights are rounded. Without validation, half of it
        checks. Default: text that the model writes.
    :param validation: Text on which int4 is checked against fp32: a .txt, .csv, .tsv or .jsonl file.
    :param text_column: The column with the text. Default: text or sentence.
    :param min_agreement: Lowest share of next tokens that equal fp32's. Default: 0.8.
    :param max_perplexity_rise: Largest rise in perplexity over fp32's, as a fraction. Default: 0.15.
    :param project: The project in the store. Default: ``[edgebench] project``.
    :param store: A folder or object-store URL. Default: ``[edgebench] store``.
    :param store_conn_id: The connection with the store's credentials. Default: ``[edgebench]
        store_conn_id``.
    :param name: A name for the record. An export's also names the model.
    :param tags: Keys and values to find the record by.
    :param commit: The model's commit. Default: its repository's, or else the version of the DAG's bundle.
    :param check: Keep the records apart from the project's history, to judge a change before it is merged.
    :param timeout_s: The job's deadline, counted from when it has the device to itself.
    """

    def __init__(
        self,
        *,
        model: Any,
        precision: Literal["fp32", "int4"] | str | XComArg | None = None,
        revision: str | XComArg | None = None,
        trust_remote_code: bool | None = False,
        builder_options: Mapping[str, Any] | None = None,
        calibration: Any = None,
        validation: Any = None,
        text_column: str | None = None,
        min_agreement: float | None = None,
        max_perplexity_rise: float | None = None,
        project: str | None = None,
        store: str | None = None,
        store_conn_id: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        commit: str | None = None,
        check: bool = False,
        timeout_s: float | None = None,
        **kwargs: Any,
    ) -> None: ...

class GetOperator(StepOperator):
    """Write a model's files and ``manifest.json`` to a folder. Returns its ``artifact`` record.

    :param model: A task's output, an artifact's id, or latest.
    :param best: Instead: the last night's best variant of MODEL/DEVICE, if it passed.
    :param baseline: Instead: the pinned model of MODEL/DEVICE/VARIANT.
    :param output_dir: The folder to write, or an object-store URL.
    :param force: Write a file that failed its night or its check. Default: false.
    :param project: The project in the store. Default: ``[edgebench] project``.
    :param store: A folder or object-store URL. Default: ``[edgebench] store``.
    :param store_conn_id: The connection with the store's credentials. Default: ``[edgebench]
        store_conn_id``.
    :param name: A name for the record. An export's also names the model.
    :param tags: Keys and values to find the record by.
    :param commit: The model's commit. Default: its repository's, or else the version of the DAG's bundle.
    :param check: Keep the records apart from the project's history, to judge a change before it is merged.
    :param timeout_s: The job's deadline, counted from when it has the device to itself.
    """

    def __init__(
        self,
        *,
        model: Any = None,
        best: str | XComArg | None = None,
        baseline: str | XComArg | None = None,
        output_dir: Any,
        force: bool | None = False,
        project: str | None = None,
        store: str | None = None,
        store_conn_id: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        commit: str | None = None,
        check: bool = False,
        timeout_s: float | None = None,
        **kwargs: Any,
    ) -> None: ...

class InvokeOperator(DeviceOperator):
    """Run ``inputs`` through a model on a device. Returns an ``invocation`` record.

    The task fails where the outputs do not match those of ``reference``.

    :param model: A task's output, a path or URL, a record id, or latest.
    :param inputs: The data to run, such as an .npz file. Default: random.
    :param reference: An ONNX, TFLite or GenAI model, run on the worker, whose outputs these must match.
        Without one, labelled data gives the model's own score.
    :param max_perplexity_rise: Largest rise in perplexity over the reference's, as a fraction. Only for
        genai.
    :param runtime: Which runtime runs the model. Default: its format's own.
    :param target: cpu, gpu, igpu or npu; or an execution provider or delegate by name.
    :param target_options: Options of that provider or delegate. Only for onnxruntime, litert.
    :param threads: CPU threads. Default: one per physical core, or 4 on a phone. Only for onnxruntime,
        litert, genai.
    :param cores: Pin it to these CPUs: big, little, or numbers such as 4-7.
    :param shapes: Sizes for inputs with dynamic dimensions. Default: a batch of 1. Not for genai.
    :param custom_ops: Libraries of custom operators, as paths or URLs. Only for onnxruntime.
    :param streams: Also measure throughput on this many streams. Only for tensorrt.
    :param tensorrt_version: Which install to use, such as 10.3. Only for tensorrt.
    :param prompt_tokens: The length of the timed prompt. Default: 128. Only for genai.
    :param new_tokens: How many tokens one run generates. Default: 64. Only for genai.
    :param batch_axes: The axis that counts samples, or none, by input or output name. Default: inferred.
        Not for genai.
    :param preprocess: For images, audio and text: imagenet, torchvision, yolo, a Hugging Face model id or
        folder, a mapping, or package.module:function. Not for genai.
    :param labels: For images: a COCO .json, an Ultralytics data.yaml, a folder of YOLO .txt files or of
        masks. For audio: a table of transcripts or classes. Or none. Not for genai.
    :param classes: The model's classes in order: a list, a text file with one on each line, an Ultralytics
        data.yaml, or a speech recognizer's vocab.json. Not for genai.
    :param max_samples: Use only this many of validation or inputs: a seeded sample, even across classes.
        Not for genai.
    :param text_column: The column of sentences. Default: text, sentence, sentence1 or query; for words,
        tokens or words.
    :param text_pair_column: The column of each pair's second text, or none. Default: text_pair or
        sentence2, or passage beside query. Not for genai.
    :param label_column: The column of labels. Default: label or relevance; for words, ner_tags or tags; for
        speech, transcription.
    :param min_agreement: Lowest agreement with the reference: in top classes, boxes, masks, words or
        neighbours. A language model has its own default. Default: 0.9.
    :param min_cosine: Lowest mean cosine similarity of an output. Default: 0.99, but none where top
        classes, objects or masks are compared. Not for genai.
    :param max_relative_error: Highest relative error of an output. Default: follows min_cosine (0.21). Not
        for genai.
    :param max_accuracy_drop: Largest fall in real accuracy, or rise in word error rate, where there are
        labels or a metric. Default: 0.02.
    :param metric: A function(outputs, labels), or its package.module:function; higher is better. Not for
        genai.
    :param model_task: What the outputs mean; with values, they are judged as plain numbers. Default:
        inferred. Not for genai.
    :param decode: A detector's layout: yolo, yolox, detr, rtdetr, ssd, boxes, a mapping that states its
        head, or package.module:function. Default: inferred. Not for genai.
    :param device: ``"local"``, or the id of an Airflow ``ssh`` connection.
    :param deferrable: Wait in the triggerer, holding no worker slot. ``local`` never defers.
    :param lock_timeout_s: How long the job may wait for the device. Default: two hours.
    :param project: The project in the store. Default: ``[edgebench] project``.
    :param store: A folder or object-store URL. Default: ``[edgebench] store``.
    :param store_conn_id: The connection with the store's credentials. Default: ``[edgebench]
        store_conn_id``.
    :param name: A name for the record. An export's also names the model.
    :param tags: Keys and values to find the record by.
    :param commit: The model's commit. Default: its repository's, or else the version of the DAG's bundle.
    :param check: Keep the records apart from the project's history, to judge a change before it is merged.
    :param timeout_s: The job's deadline, counted from when it has the device to itself.
    """

    def __init__(
        self,
        *,
        model: Any,
        inputs: Any = None,
        reference: Any = None,
        max_perplexity_rise: float | None = None,
        runtime: str | None = None,
        target: str | XComArg | None = None,
        target_options: Mapping[str, Any] | None = None,
        threads: int | None = None,
        cores: str | None = None,
        shapes: Mapping[str, Any] | str | XComArg | None = None,
        custom_ops: Any = None,
        streams: int | None = None,
        tensorrt_version: str | None = None,
        prompt_tokens: int | None = None,
        new_tokens: int | None = None,
        batch_axes: Mapping[str, Any] | None = None,
        preprocess: Any = None,
        labels: Any = None,
        classes: Any = None,
        max_samples: int | None = None,
        text_column: str | None = None,
        text_pair_column: str | None = None,
        label_column: str | None = None,
        min_agreement: float | None = 0.9,
        min_cosine: float | None = None,
        max_relative_error: float | None = None,
        max_accuracy_drop: float | None = 0.02,
        metric: str | Callable[..., Any] | None = None,
        model_task: Literal[
            "classification",
            "detection",
            "pose",
            "instance_segmentation",
            "oriented_detection",
            "segmentation",
            "embedding",
            "ranking",
            "token_classification",
            "regression",
            "ctc",
            "values",
        ]
        | None = None,
        decode: str | Mapping[str, Any] | Callable[..., Any] | None = None,
        device: str = "local",
        deferrable: bool = ...,
        lock_timeout_s: float | None = None,
        project: str | None = None,
        store: str | None = None,
        store_conn_id: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        commit: str | None = None,
        check: bool = False,
        timeout_s: float | None = None,
        **kwargs: Any,
    ) -> None: ...

class OptimizeOnnxOperator(DeviceOperator):
    """Fold constants, fuse and remove nodes, and check every output. Returns an ``artifact`` record.

    :param model: An ONNX model: a task's output, a path or URL, a record id, or latest.
    :param level: basic gives standard ONNX, and extended a graph for ONNX Runtime on any CPU; both run on
        the worker. all runs on the device, and its result only on such a device. Default: basic.
    :param inputs: Samples for the check. Default: random data.
    :param shapes: Sizes for inputs with dynamic dimensions.
    :param tolerance: Allowed difference, absolute plus relative. Default: 0.001, or 0.02 for float16.
    :param custom_ops: Libraries of custom operators that the model needs, as paths or URLs.
    :param batch_axes: The axis that counts samples, or none, by input or output name. Default: inferred.
        Not for genai.
    :param preprocess: For images, audio and text: imagenet, torchvision, yolo, a Hugging Face model id or
        folder, a mapping, or package.module:function. Not for genai.
    :param labels: For images: a COCO .json, an Ultralytics data.yaml, a folder of YOLO .txt files or of
        masks. For audio: a table of transcripts or classes. Or none. Not for genai.
    :param classes: The model's classes in order: a list, a text file with one on each line, an Ultralytics
        data.yaml, or a speech recognizer's vocab.json. Not for genai.
    :param max_samples: Use only this many of validation or inputs: a seeded sample, even across classes.
        Not for genai.
    :param text_column: The column of sentences. Default: text, sentence, sentence1 or query; for words,
        tokens or words.
    :param text_pair_column: The column of each pair's second text, or none. Default: text_pair or
        sentence2, or passage beside query. Not for genai.
    :param label_column: The column of labels. Default: label or relevance; for words, ner_tags or tags; for
        speech, transcription.
    :param device: ``"local"``, or the id of an Airflow ``ssh`` connection.
    :param deferrable: Wait in the triggerer, holding no worker slot. ``local`` never defers.
    :param lock_timeout_s: How long the job may wait for the device. Default: two hours.
    :param project: The project in the store. Default: ``[edgebench] project``.
    :param store: A folder or object-store URL. Default: ``[edgebench] store``.
    :param store_conn_id: The connection with the store's credentials. Default: ``[edgebench]
        store_conn_id``.
    :param name: A name for the record. An export's also names the model.
    :param tags: Keys and values to find the record by.
    :param commit: The model's commit. Default: its repository's, or else the version of the DAG's bundle.
    :param check: Keep the records apart from the project's history, to judge a change before it is merged.
    :param timeout_s: The job's deadline, counted from when it has the device to itself.
    """

    def __init__(
        self,
        *,
        model: Any,
        level: Literal["basic", "extended", "all"] | None = "basic",
        inputs: Any = None,
        shapes: Mapping[str, Any] | str | XComArg | None = None,
        tolerance: float | None = None,
        custom_ops: Any = None,
        batch_axes: Mapping[str, Any] | None = None,
        preprocess: Any = None,
        labels: Any = None,
        classes: Any = None,
        max_samples: int | None = None,
        text_column: str | None = None,
        text_pair_column: str | None = None,
        label_column: str | None = None,
        device: str = "local",
        deferrable: bool = ...,
        lock_timeout_s: float | None = None,
        project: str | None = None,
        store: str | None = None,
        store_conn_id: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        commit: str | None = None,
        check: bool = False,
        timeout_s: float | None = None,
        **kwargs: Any,
    ) -> None: ...

class OrtQuantizeOperator(DeviceOperator):
    """Quantize with ONNX Runtime and check the accuracy on ``device``. Returns an ``artifact`` record.

    The task fails as ``rejected`` where the model misses the gate. An unchanged model comes from the cache.

    :param model: An FP32 ONNX model: a task's output, a path or URL, a record id, or latest.
    :param calibration: Typical inputs. Default: random, and unverified.
    :param validation: Inputs for the gate, optionally with labels. Default: half of calibration.
    :param recipe: auto searches for the fastest INT8 model that passes. int4 is for weights only. Default:
        auto.
    :param target: Where the result will run. auto and static build the form that it takes; for qnn,
        Qualcomm's NPU, that has fixed input shapes. A fleet passes its cell's. Default: cpu.
    :param per_channel: One weight scale per output channel. Default: true.
    :param reduce_range: 7-bit weights. On x86 without VNNI, 8-bit weights can overflow. Default: on, unless
        you ask for int16 or build for an accelerator.
    :param calibration_method: How activation ranges are chosen. percentile (99.99) and mse take a second
        pass over the data; memory does not grow with the samples. Default: minmax.
    :param activations: int16 goes with static or auto, and is for NPUs: a CPU gains little or nothing.
        Default: int8; auto tries int16 where nothing else passes.
    :param tune_dense: Round dense layers (of up to 4,096 inputs) so that errors cancel on the calibration
        data. For 8-bit activations, a Mul also evens out their channels. Default: for int4 and int16, and
        as auto needs.
    :param exclude_nodes: Names of nodes to keep in float.
    :param shapes: Sizes for inputs with dynamic dimensions, for random data.
    :param time_budget_s: A last resort: a search starts no candidate that would end after it, but for the
        first. With a larger one, it goes on from where it stopped. Default: 1800.
    :param min_agreement: Lowest agreement with the reference: in top classes, boxes, masks, words or
        neighbours. A language model has its own default. Default: 0.9.
    :param min_cosine: Lowest mean cosine similarity of an output. Default: 0.99, but none where top
        classes, objects or masks are compared. Not for genai.
    :param max_relative_error: Highest relative error of an output. Default: follows min_cosine (0.21). Not
        for genai.
    :param max_accuracy_drop: Largest fall in real accuracy, or rise in word error rate, where there are
        labels or a metric. Default: 0.02.
    :param metric: A function(outputs, labels), or its package.module:function; higher is better. Not for
        genai.
    :param model_task: What the outputs mean; with values, they are judged as plain numbers. Default:
        inferred. Not for genai.
    :param decode: A detector's layout: yolo, yolox, detr, rtdetr, ssd, boxes, a mapping that states its
        head, or package.module:function. Default: inferred. Not for genai.
    :param custom_ops: Libraries of custom operators that the model needs, as paths or URLs.
    :param batch_axes: The axis that counts samples, or none, by input or output name. Default: inferred.
        Not for genai.
    :param preprocess: For images, audio and text: imagenet, torchvision, yolo, a Hugging Face model id or
        folder, a mapping, or package.module:function. Not for genai.
    :param labels: For images: a COCO .json, an Ultralytics data.yaml, a folder of YOLO .txt files or of
        masks. For audio: a table of transcripts or classes. Or none. Not for genai.
    :param classes: The model's classes in order: a list, a text file with one on each line, an Ultralytics
        data.yaml, or a speech recognizer's vocab.json. Not for genai.
    :param max_samples: Use only this many of validation or inputs: a seeded sample, even across classes.
        Not for genai.
    :param text_column: The column of sentences. Default: text, sentence, sentence1 or query; for words,
        tokens or words.
    :param text_pair_column: The column of each pair's second text, or none. Default: text_pair or
        sentence2, or passage beside query. Not for genai.
    :param label_column: The column of labels. Default: label or relevance; for words, ner_tags or tags; for
        speech, transcription.
    :param device: ``"local"``, or the id of an Airflow ``ssh`` connection.
    :param deferrable: Wait in the triggerer, holding no worker slot. ``local`` never defers.
    :param lock_timeout_s: How long the job may wait for the device. Default: two hours.
    :param project: The project in the store. Default: ``[edgebench] project``.
    :param store: A folder or object-store URL. Default: ``[edgebench] store``.
    :param store_conn_id: The connection with the store's credentials. Default: ``[edgebench]
        store_conn_id``.
    :param name: A name for the record. An export's also names the model.
    :param tags: Keys and values to find the record by.
    :param commit: The model's commit. Default: its repository's, or else the version of the DAG's bundle.
    :param check: Keep the records apart from the project's history, to judge a change before it is merged.
    :param timeout_s: The job's deadline, counted from when it has the device to itself.
    """

    def __init__(
        self,
        *,
        model: Any,
        calibration: Any = None,
        validation: Any = None,
        recipe: Literal["auto", "static", "dynamic", "int4", "tensorrt"] | str | XComArg | None = "auto",
        target: Literal["cpu", "qnn", "tensorrt"] | str | XComArg | None = "cpu",
        per_channel: bool | None = True,
        reduce_range: bool | None = None,
        calibration_method: Literal["minmax", "percentile", "mse"] | None = None,
        activations: Literal["int8", "int16"] | None = None,
        tune_dense: bool | None = None,
        exclude_nodes: Sequence[Any] | None = None,
        shapes: Mapping[str, Any] | str | XComArg | None = None,
        time_budget_s: float | None = 1800,
        min_agreement: float | None = 0.9,
        min_cosine: float | None = None,
        max_relative_error: float | None = None,
        max_accuracy_drop: float | None = 0.02,
        metric: str | Callable[..., Any] | None = None,
        model_task: Literal[
            "classification",
            "detection",
            "pose",
            "instance_segmentation",
            "oriented_detection",
            "segmentation",
            "embedding",
            "ranking",
            "token_classification",
            "regression",
            "ctc",
            "values",
        ]
        | None = None,
        decode: str | Mapping[str, Any] | Callable[..., Any] | None = None,
        custom_ops: Any = None,
        batch_axes: Mapping[str, Any] | None = None,
        preprocess: Any = None,
        labels: Any = None,
        classes: Any = None,
        max_samples: int | None = None,
        text_column: str | None = None,
        text_pair_column: str | None = None,
        label_column: str | None = None,
        device: str = "local",
        deferrable: bool = ...,
        lock_timeout_s: float | None = None,
        project: str | None = None,
        store: str | None = None,
        store_conn_id: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        commit: str | None = None,
        check: bool = False,
        timeout_s: float | None = None,
        **kwargs: Any,
    ) -> None: ...

class ProfileOperator(DeviceOperator):
    """Measure latency, load time, memory, energy and the slowest layers. Returns a ``profile`` record.

    :param model: A task's output, a path or URL, a record id, or latest.
    :param baseline: A model to measure beside it. The record's comparison then holds the verdict.
    :param duration_s: Then keep it running for this many seconds, as a sustained run.
    :param rate_hz: Frames a second during duration_s; late ones are counted. Default: flat out.
    :param layers: Also time each layer, in a separate pass. Default: true.
    :param compare_budget_s: When an unclear comparison gives up. Default: 45 s, or longer for a slow model.
    :param inputs: Data whose first sample is timed. Default: seeded random values.
    :param runs: Timed runs in each process. Default: about 340, within 0.3 to 2 s, and at least 10.
    :param min_runs: The fewest timed runs in all: p90 needs 100, and p99 1,000.
    :param processes: Fresh processes. Default: 3; with a baseline, until the verdict is clear.
    :param threshold: The smallest change that counts, as a fraction. Default: 0.02.
    :param settle_s: The longest wait for a hot or busy device. Default: 30.
    :param energy: Also measure energy, in a separate pass, where there is a sensor. Default: true.
    :param runtime: Which runtime runs the model. Default: its format's own.
    :param target: cpu, gpu, igpu or npu; or an execution provider or delegate by name.
    :param target_options: Options of that provider or delegate. Only for onnxruntime, litert.
    :param threads: CPU threads. Default: one per physical core, or 4 on a phone. Only for onnxruntime,
        litert, genai.
    :param cores: Pin it to these CPUs: big, little, or numbers such as 4-7.
    :param shapes: Sizes for inputs with dynamic dimensions. Default: a batch of 1. Not for genai.
    :param custom_ops: Libraries of custom operators, as paths or URLs. Only for onnxruntime.
    :param streams: Also measure throughput on this many streams. Only for tensorrt.
    :param tensorrt_version: Which install to use, such as 10.3. Only for tensorrt.
    :param prompt_tokens: The length of the timed prompt. Default: 128. Only for genai.
    :param new_tokens: How many tokens one run generates. Default: 64. Only for genai.
    :param batch_axes: The axis that counts samples, or none, by input or output name. Default: inferred.
        Not for genai.
    :param preprocess: For images, audio and text: imagenet, torchvision, yolo, a Hugging Face model id or
        folder, a mapping, or package.module:function. Not for genai.
    :param labels: For images: a COCO .json, an Ultralytics data.yaml, a folder of YOLO .txt files or of
        masks. For audio: a table of transcripts or classes. Or none. Not for genai.
    :param classes: The model's classes in order: a list, a text file with one on each line, an Ultralytics
        data.yaml, or a speech recognizer's vocab.json. Not for genai.
    :param max_samples: Use only this many of validation or inputs: a seeded sample, even across classes.
        Not for genai.
    :param text_column: The column of sentences. Default: text, sentence, sentence1 or query; for words,
        tokens or words.
    :param text_pair_column: The column of each pair's second text, or none. Default: text_pair or
        sentence2, or passage beside query. Not for genai.
    :param label_column: The column of labels. Default: label or relevance; for words, ner_tags or tags; for
        speech, transcription.
    :param device: ``"local"``, or the id of an Airflow ``ssh`` connection.
    :param deferrable: Wait in the triggerer, holding no worker slot. ``local`` never defers.
    :param lock_timeout_s: How long the job may wait for the device. Default: two hours.
    :param project: The project in the store. Default: ``[edgebench] project``.
    :param store: A folder or object-store URL. Default: ``[edgebench] store``.
    :param store_conn_id: The connection with the store's credentials. Default: ``[edgebench]
        store_conn_id``.
    :param name: A name for the record. An export's also names the model.
    :param tags: Keys and values to find the record by.
    :param commit: The model's commit. Default: its repository's, or else the version of the DAG's bundle.
    :param check: Keep the records apart from the project's history, to judge a change before it is merged.
    :param timeout_s: The job's deadline, counted from when it has the device to itself.
    """

    def __init__(
        self,
        *,
        model: Any,
        baseline: Any = None,
        duration_s: float | None = None,
        rate_hz: float | None = None,
        layers: bool | None = True,
        compare_budget_s: float | None = None,
        inputs: Any = None,
        runs: int | None = None,
        min_runs: int | None = None,
        processes: int | None = None,
        threshold: float | None = 0.02,
        settle_s: float | None = 30,
        energy: bool | None = True,
        runtime: str | None = None,
        target: str | XComArg | None = None,
        target_options: Mapping[str, Any] | None = None,
        threads: int | None = None,
        cores: str | None = None,
        shapes: Mapping[str, Any] | str | XComArg | None = None,
        custom_ops: Any = None,
        streams: int | None = None,
        tensorrt_version: str | None = None,
        prompt_tokens: int | None = None,
        new_tokens: int | None = None,
        batch_axes: Mapping[str, Any] | None = None,
        preprocess: Any = None,
        labels: Any = None,
        classes: Any = None,
        max_samples: int | None = None,
        text_column: str | None = None,
        text_pair_column: str | None = None,
        label_column: str | None = None,
        device: str = "local",
        deferrable: bool = ...,
        lock_timeout_s: float | None = None,
        project: str | None = None,
        store: str | None = None,
        store_conn_id: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        commit: str | None = None,
        check: bool = False,
        timeout_s: float | None = None,
        **kwargs: Any,
    ) -> None: ...

class PromoteOperator(StepOperator):
    """Make an artifact the baseline of the cells that measured it, and emit an asset event. Returns it.

    :param model: A task's output, an artifact's id, or latest. An exported model also promotes the variants
        built from it.
    :param devices: Only on these devices of the fleet file.
    :param variants: Only in these variants.
    :param force: Promote it even where it is unverified, was rejected, or has not been measured. Default:
        false.
    :param project: The project in the store. Default: ``[edgebench] project``.
    :param store: A folder or object-store URL. Default: ``[edgebench] store``.
    :param store_conn_id: The connection with the store's credentials. Default: ``[edgebench]
        store_conn_id``.
    :param name: A name for the record. An export's also names the model.
    :param tags: Keys and values to find the record by.
    :param commit: The model's commit. Default: its repository's, or else the version of the DAG's bundle.
    :param check: Keep the records apart from the project's history, to judge a change before it is merged.
    :param timeout_s: The job's deadline, counted from when it has the device to itself.
    """

    def __init__(
        self,
        *,
        model: Any,
        devices: Sequence[Any] | str | XComArg | None = None,
        variants: Sequence[Any] | str | XComArg | None = None,
        force: bool | None = False,
        project: str | None = None,
        store: str | None = None,
        store_conn_id: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        commit: str | None = None,
        check: bool = False,
        timeout_s: float | None = None,
        **kwargs: Any,
    ) -> None: ...

class RegressionGateOperator(StepOperator):
    """Fail the run on a night with an error among its findings. Otherwise returns the ``night`` record.

    :param night: The report's output, or a night's id. Default: that of the report directly upstream.
    :param severity: What a kind of finding counts as, as in {"inconclusive": "error"}.
    :param project: The project in the store. Default: ``[edgebench] project``.
    :param store: A folder or object-store URL. Default: ``[edgebench] store``.
    :param store_conn_id: The connection with the store's credentials. Default: ``[edgebench]
        store_conn_id``.
    :param name: A name for the record. An export's also names the model.
    :param tags: Keys and values to find the record by.
    :param commit: The model's commit. Default: its repository's, or else the version of the DAG's bundle.
    :param check: Keep the records apart from the project's history, to judge a change before it is merged.
    :param timeout_s: The job's deadline, counted from when it has the device to itself.
    """

    def __init__(
        self,
        *,
        night: Any = None,
        severity: Mapping[str, Any] | None = None,
        project: str | None = None,
        store: str | None = None,
        store_conn_id: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        commit: str | None = None,
        check: bool = False,
        timeout_s: float | None = None,
        **kwargs: Any,
    ) -> None: ...

class SweepOperator(DeviceOperator):
    """Measure every combination of some settings, interleaved in one job. Returns a ``sweep`` record.

    A point that fails has an ``error``, and the task fails only if all do.

    :param model: A task's output, a path or URL, a record id, or latest.
    :param vary: The values to try, by option: {"threads": [1, 2, 4]}, or as a flag threads=1,2,4. Every
        combination is a point.
    :param processes: Fresh processes for each point. Default: 5.
    :param inputs: Data whose first sample is timed. Default: seeded random values.
    :param runs: Timed runs in each process. Default: about 340, within 0.3 to 2 s, and at least 10.
    :param min_runs: The fewest timed runs in all: p90 needs 100, and p99 1,000.
    :param threshold: The smallest change that counts, as a fraction. Default: 0.02.
    :param settle_s: The longest wait for a hot or busy device. Default: 30.
    :param energy: Also measure energy, in a separate pass, where there is a sensor. Default: true.
    :param runtime: Which runtime runs the model. Default: its format's own.
    :param target: cpu, gpu, igpu or npu; or an execution provider or delegate by name.
    :param target_options: Options of that provider or delegate. Only for onnxruntime, litert.
    :param threads: CPU threads. Default: one per physical core, or 4 on a phone. Only for onnxruntime,
        litert, genai.
    :param cores: Pin it to these CPUs: big, little, or numbers such as 4-7.
    :param shapes: Sizes for inputs with dynamic dimensions. Default: a batch of 1. Not for genai.
    :param custom_ops: Libraries of custom operators, as paths or URLs. Only for onnxruntime.
    :param streams: Also measure throughput on this many streams. Only for tensorrt.
    :param tensorrt_version: Which install to use, such as 10.3. Only for tensorrt.
    :param prompt_tokens: The length of the timed prompt. Default: 128. Only for genai.
    :param new_tokens: How many tokens one run generates. Default: 64. Only for genai.
    :param batch_axes: The axis that counts samples, or none, by input or output name. Default: inferred.
        Not for genai.
    :param preprocess: For images, audio and text: imagenet, torchvision, yolo, a Hugging Face model id or
        folder, a mapping, or package.module:function. Not for genai.
    :param labels: For images: a COCO .json, an Ultralytics data.yaml, a folder of YOLO .txt files or of
        masks. For audio: a table of transcripts or classes. Or none. Not for genai.
    :param classes: The model's classes in order: a list, a text file with one on each line, an Ultralytics
        data.yaml, or a speech recognizer's vocab.json. Not for genai.
    :param max_samples: Use only this many of validation or inputs: a seeded sample, even across classes.
        Not for genai.
    :param text_column: The column of sentences. Default: text, sentence, sentence1 or query; for words,
        tokens or words.
    :param text_pair_column: The column of each pair's second text, or none. Default: text_pair or
        sentence2, or passage beside query. Not for genai.
    :param label_column: The column of labels. Default: label or relevance; for words, ner_tags or tags; for
        speech, transcription.
    :param device: ``"local"``, or the id of an Airflow ``ssh`` connection.
    :param deferrable: Wait in the triggerer, holding no worker slot. ``local`` never defers.
    :param lock_timeout_s: How long the job may wait for the device. Default: two hours.
    :param project: The project in the store. Default: ``[edgebench] project``.
    :param store: A folder or object-store URL. Default: ``[edgebench] store``.
    :param store_conn_id: The connection with the store's credentials. Default: ``[edgebench]
        store_conn_id``.
    :param name: A name for the record. An export's also names the model.
    :param tags: Keys and values to find the record by.
    :param commit: The model's commit. Default: its repository's, or else the version of the DAG's bundle.
    :param check: Keep the records apart from the project's history, to judge a change before it is merged.
    :param timeout_s: The job's deadline, counted from when it has the device to itself.
    """

    def __init__(
        self,
        *,
        model: Any,
        vary: Mapping[str, Any] | str | XComArg,
        processes: int | None = 5,
        inputs: Any = None,
        runs: int | None = None,
        min_runs: int | None = None,
        threshold: float | None = 0.02,
        settle_s: float | None = 30,
        energy: bool | None = True,
        runtime: str | None = None,
        target: str | XComArg | None = None,
        target_options: Mapping[str, Any] | None = None,
        threads: int | None = None,
        cores: str | None = None,
        shapes: Mapping[str, Any] | str | XComArg | None = None,
        custom_ops: Any = None,
        streams: int | None = None,
        tensorrt_version: str | None = None,
        prompt_tokens: int | None = None,
        new_tokens: int | None = None,
        batch_axes: Mapping[str, Any] | None = None,
        preprocess: Any = None,
        labels: Any = None,
        classes: Any = None,
        max_samples: int | None = None,
        text_column: str | None = None,
        text_pair_column: str | None = None,
        label_column: str | None = None,
        device: str = "local",
        deferrable: bool = ...,
        lock_timeout_s: float | None = None,
        project: str | None = None,
        store: str | None = None,
        store_conn_id: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        commit: str | None = None,
        check: bool = False,
        timeout_s: float | None = None,
        **kwargs: Any,
    ) -> None: ...

class TfliteCompileOperator(StepOperator):
    """Convert an ONNX model on the worker, and check it in LiteRT. Returns an ``artifact`` record.

    :param target: Where the file will run. For cpu, int8 is the fastest that is accurate; for npu, which
        includes the Edge TPU, it is all in integers. A fleet passes its cell's. Default: cpu.
    :param python: The interpreter of an environment with onnx2tf. Default: one made on first use.
    :param time_budget_s: A last resort: the search for int8 starts no candidate that would end after it. A
        run with a larger budget goes on from there. Default: 600.
    :param model: An ONNX model: a task's output, a path or URL, a record id, or latest.
    :param precision: Of the weights and layers. Inputs and outputs stay float32. Default: fp16.
    :param calibration: Samples that set the ranges for int8.
    :param validation: Samples for the accuracy check. Default: from calibration, or else random.
    :param shapes: Sizes for dynamic inputs. The file's shapes are fixed, which delegates need. Default:
        those of the data, at batch 1.
    :param batch_axes: The axis that counts samples, or none, by input or output name. Default: inferred.
        Not for genai.
    :param preprocess: For images, audio and text: imagenet, torchvision, yolo, a Hugging Face model id or
        folder, a mapping, or package.module:function. Not for genai.
    :param labels: For images: a COCO .json, an Ultralytics data.yaml, a folder of YOLO .txt files or of
        masks. For audio: a table of transcripts or classes. Or none. Not for genai.
    :param classes: The model's classes in order: a list, a text file with one on each line, an Ultralytics
        data.yaml, or a speech recognizer's vocab.json. Not for genai.
    :param max_samples: Use only this many of validation or inputs: a seeded sample, even across classes.
        Not for genai.
    :param text_column: The column of sentences. Default: text, sentence, sentence1 or query; for words,
        tokens or words.
    :param text_pair_column: The column of each pair's second text, or none. Default: text_pair or
        sentence2, or passage beside query. Not for genai.
    :param label_column: The column of labels. Default: label or relevance; for words, ner_tags or tags; for
        speech, transcription.
    :param min_agreement: Lowest agreement with the reference: in top classes, boxes, masks, words or
        neighbours. A language model has its own default. Default: 0.9.
    :param min_cosine: Lowest mean cosine similarity of an output. Default: 0.99, but none where top
        classes, objects or masks are compared. Not for genai.
    :param max_relative_error: Highest relative error of an output. Default: follows min_cosine (0.21). Not
        for genai.
    :param max_accuracy_drop: Largest fall in real accuracy, or rise in word error rate, where there are
        labels or a metric. Default: 0.02.
    :param metric: A function(outputs, labels), or its package.module:function; higher is better. Not for
        genai.
    :param model_task: What the outputs mean; with values, they are judged as plain numbers. Default:
        inferred. Not for genai.
    :param decode: A detector's layout: yolo, yolox, detr, rtdetr, ssd, boxes, a mapping that states its
        head, or package.module:function. Default: inferred. Not for genai.
    :param project: The project in the store. Default: ``[edgebench] project``.
    :param store: A folder or object-store URL. Default: ``[edgebench] store``.
    :param store_conn_id: The connection with the store's credentials. Default: ``[edgebench]
        store_conn_id``.
    :param name: A name for the record. An export's also names the model.
    :param tags: Keys and values to find the record by.
    :param commit: The model's commit. Default: its repository's, or else the version of the DAG's bundle.
    :param check: Keep the records apart from the project's history, to judge a change before it is merged.
    :param timeout_s: The job's deadline, counted from when it has the device to itself.
    """

    def __init__(
        self,
        *,
        target: Literal["cpu", "npu"] | str | XComArg | None = "cpu",
        python: Any = None,
        time_budget_s: float | None = 600,
        model: Any,
        precision: Literal["fp32", "fp16", "int8"] | str | XComArg | None = "fp16",
        calibration: Any = None,
        validation: Any = None,
        shapes: Mapping[str, Any] | str | XComArg | None = None,
        batch_axes: Mapping[str, Any] | None = None,
        preprocess: Any = None,
        labels: Any = None,
        classes: Any = None,
        max_samples: int | None = None,
        text_column: str | None = None,
        text_pair_column: str | None = None,
        label_column: str | None = None,
        min_agreement: float | None = 0.9,
        min_cosine: float | None = None,
        max_relative_error: float | None = None,
        max_accuracy_drop: float | None = 0.02,
        metric: str | Callable[..., Any] | None = None,
        model_task: Literal[
            "classification",
            "detection",
            "pose",
            "instance_segmentation",
            "oriented_detection",
            "segmentation",
            "embedding",
            "ranking",
            "token_classification",
            "regression",
            "ctc",
            "values",
        ]
        | None = None,
        decode: str | Mapping[str, Any] | Callable[..., Any] | None = None,
        project: str | None = None,
        store: str | None = None,
        store_conn_id: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        commit: str | None = None,
        check: bool = False,
        timeout_s: float | None = None,
        **kwargs: Any,
    ) -> None: ...

class TrtexecCompileOperator(DeviceOperator):
    """Build an engine with trtexec, on the device that will run it. Returns an ``artifact`` record.

    :param model: An ONNX model: a task's output, a path or URL, a record id, or latest.
    :param precision: Of the engine's layers. Default: fp16.
    :param calibration: Samples for INT8 scales; without validation, also for the check.
    :param calibration_cache: A TensorRT calibration cache with the INT8 scales. It takes precedence over
        calibration, but TensorRT 11 reads none. Exporting again can rename its tensors.
    :param validation: Samples for the check against the ONNX model. Default: from calibration, or random.
    :param shapes: Required for each dynamic input: one shape, or a range as in {"x": {"min": [1, 3], "opt":
        [4, 3], "max": [8, 3]}}.
    :param workspace_mb: Most scratch memory for one layer, in MiB. Default: TensorRT's own, but 1024 on
        8.2, whose own is 16.
    :param dla_core: Build for this DLA core of a Jetson. TensorRT 11.0 to 11.3 have no DLA.
    :param gpu_fallback: Run layers that the DLA lacks on the GPU. Default: true.
    :param plugins: Plugin libraries built for the device, as paths on the worker or URLs. They are stored
        with the engine.
    :param tensorrt_version: Which TensorRT install to use, such as 10.3.
    :param trtexec_args: Further build flags, one --name=value each. Flags that repeat or contradict ours
        are refused, as are those that change the layout of inputs and outputs.
    :param batch_axes: The axis that counts samples, or none, by input or output name. Default: inferred.
        Not for genai.
    :param preprocess: For images, audio and text: imagenet, torchvision, yolo, a Hugging Face model id or
        folder, a mapping, or package.module:function. Not for genai.
    :param labels: For images: a COCO .json, an Ultralytics data.yaml, a folder of YOLO .txt files or of
        masks. For audio: a table of transcripts or classes. Or none. Not for genai.
    :param classes: The model's classes in order: a list, a text file with one on each line, an Ultralytics
        data.yaml, or a speech recognizer's vocab.json. Not for genai.
    :param max_samples: Use only this many of validation or inputs: a seeded sample, even across classes.
        Not for genai.
    :param text_column: The column of sentences. Default: text, sentence, sentence1 or query; for words,
        tokens or words.
    :param text_pair_column: The column of each pair's second text, or none. Default: text_pair or
        sentence2, or passage beside query. Not for genai.
    :param label_column: The column of labels. Default: label or relevance; for words, ner_tags or tags; for
        speech, transcription.
    :param min_agreement: Lowest agreement with the reference: in top classes, boxes, masks, words or
        neighbours. A language model has its own default. Default: 0.9.
    :param min_cosine: Lowest mean cosine similarity of an output. Default: 0.99, but none where top
        classes, objects or masks are compared. Not for genai.
    :param max_relative_error: Highest relative error of an output. Default: follows min_cosine (0.21). Not
        for genai.
    :param max_accuracy_drop: Largest fall in real accuracy, or rise in word error rate, where there are
        labels or a metric. Default: 0.02.
    :param metric: A function(outputs, labels), or its package.module:function; higher is better. Not for
        genai.
    :param model_task: What the outputs mean; with values, they are judged as plain numbers. Default:
        inferred. Not for genai.
    :param decode: A detector's layout: yolo, yolox, detr, rtdetr, ssd, boxes, a mapping that states its
        head, or package.module:function. Default: inferred. Not for genai.
    :param device: ``"local"``, or the id of an Airflow ``ssh`` connection.
    :param deferrable: Wait in the triggerer, holding no worker slot. ``local`` never defers.
    :param lock_timeout_s: How long the job may wait for the device. Default: two hours.
    :param project: The project in the store. Default: ``[edgebench] project``.
    :param store: A folder or object-store URL. Default: ``[edgebench] store``.
    :param store_conn_id: The connection with the store's credentials. Default: ``[edgebench]
        store_conn_id``.
    :param name: A name for the record. An export's also names the model.
    :param tags: Keys and values to find the record by.
    :param commit: The model's commit. Default: its repository's, or else the version of the DAG's bundle.
    :param check: Keep the records apart from the project's history, to judge a change before it is merged.
    :param timeout_s: The job's deadline, counted from when it has the device to itself.
    """

    def __init__(
        self,
        *,
        model: Any,
        precision: Literal["fp32", "fp16", "int8"] | str | XComArg | None = "fp16",
        calibration: Any = None,
        calibration_cache: Any = None,
        validation: Any = None,
        shapes: Mapping[str, Any] | str | XComArg | None = None,
        workspace_mb: int | None = None,
        dla_core: int | None = None,
        gpu_fallback: bool | None = True,
        plugins: Any = None,
        tensorrt_version: str | XComArg | None = None,
        trtexec_args: Sequence[Any] | str | XComArg | None = None,
        batch_axes: Mapping[str, Any] | None = None,
        preprocess: Any = None,
        labels: Any = None,
        classes: Any = None,
        max_samples: int | None = None,
        text_column: str | None = None,
        text_pair_column: str | None = None,
        label_column: str | None = None,
        min_agreement: float | None = 0.9,
        min_cosine: float | None = None,
        max_relative_error: float | None = None,
        max_accuracy_drop: float | None = 0.02,
        metric: str | Callable[..., Any] | None = None,
        model_task: Literal[
            "classification",
            "detection",
            "pose",
            "instance_segmentation",
            "oriented_detection",
            "segmentation",
            "embedding",
            "ranking",
            "token_classification",
            "regression",
            "ctc",
            "values",
        ]
        | None = None,
        decode: str | Mapping[str, Any] | Callable[..., Any] | None = None,
        device: str = "local",
        deferrable: bool = ...,
        lock_timeout_s: float | None = None,
        project: str | None = None,
        store: str | None = None,
        store_conn_id: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        commit: str | None = None,
        check: bool = False,
        timeout_s: float | None = None,
        **kwargs: Any,
    ) -> None: ...
