# The image holds these models, so every worker has the same files. Yours could be at s3://edgebench/...
project: simulated
schedule: "0 2 * * *"

models:
  digits:
    source: ../models/digits.onnx
    calibration: ../models/digits-calibration.npz
    validation: ../models/digits-validation.npz
  convnet:
    source: ../models/convnet.onnx
    calibration: ../models/convnet-calibration.npz
    validation: ../models/convnet-validation.npz

devices:
  board_a: {device: board_a}
  board_b: {device: board_b}
