"""Input, calibration and validation data, as people bring it, made fit for one model."""
