project: vision
dag_id: nightly
schedule: "0 2 * * *"
assets: [s3://models/net.onnx]
store: store
store_conn_id: bucket
tags: {team: vision}
retries: 1
retry_delay_s: 30
max_device_minutes: 30
severity: {inconclusive: error, larger: warning}
mlflow_experiment: nights
defaults:
  runs: 10
  processes: 2
  layers: true
  threshold: 0.03
  compare_budget_s: 60
  settle_s: 5
  min_agreement: 0.9
  min_cosine: 0.99
  max_relative_error: 0.2
  max_accuracy_drop: 0.02
  metric: my.metrics:score
models:
  net:
    source: my.models:build
    calibration: calibration.npz
    validation: validation.npz
    inputs: sample.npz
    shapes: {image: [1, 3, 8, 8]}
    opset: 17
    tolerance: 0.001
    python: /opt/torch/bin/python
    dynamic_axes: {image: {0: batch}}
    input_names: [image]
    output_names: [logits]
    external_weights: false
    compare_speed: false
    timeout_s: 600
    budget: {latency_ms: 40, memory_mb: 200, size_mb: 20, accuracy: 0.9, top1_agreement: 0.9, cosine: 0.99}
  "café v2": {source: net.onnx}
devices:
  pi:
    device: pi
    runtime: onnxruntime
    optional: true
    queue: lab
    pool: boards
    timeout_s: 600
    lock_timeout_s: 600
    threads: 2
    target: cpu
    target_options: {use_arena: 1}
    budget: {latency_ms: 90}
    variants:
      fp32: {level: extended}
      int8: {}
      tuned:
        precision: int8
        build_on: device
        recipe: static
        per_channel: true
        reduce_range: false
        calibration_method: minmax
        exclude_nodes: [head]
        time_budget_s: 60
        budget: {latency_ms: 30}
  worker: {device: local, models: [net], variants: {int8: {recipe: dynamic}}}
  orin:
    device: ssh://me@orin
    runtime: tensorrt
    models: [net]
    tensorrt_version: "10.3"
    streams: 2
    workspace_mb: 512
    plugins: [plugin.so]
    trtexec_args: [--noTF32]
    variants:
      fp16: {}
      dla: {precision: int8, dla_core: 0, gpu_fallback: true, calibration_cache: net.cache}
  coral: {device: coral, runtime: litert, models: [net], python: /opt/onnx2tf/bin/python, variants: [fp32, int8]}
  s24:
    phone: Samsung Galaxy S24
    os_version: "14"
    project_arn: arn:aws:devicefarm:us-west-2:123456789012:project:p
    aws_conn_id: aws
    benchmark_model: benchmark_model
    libraries: [delegate.so]
    test_host: amazon_linux_2
    target: gpu
