# Every model runs on every device, in every variant. docs/fleet.md lists the keys.
project: example
schedule: "0 2 * * *"

models:
  digits:
    source: example_models:build_digits    # or models/digits.onnx, or s3://...
    calibration: example_models:calibration
    validation: example_models:validation
    budget: {accuracy: 0.9, size_mb: 1}

devices:
  worker:
    device: local
  board:
    device: board                          # the id of an Airflow ssh connection
    optional: true                         # the night can pass without it
