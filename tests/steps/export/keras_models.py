"""Runs in the TensorFlow environment: as a script it saves models, and what TensorFlow makes of some data."""

import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf


def two_heads():
    keras.utils.set_random_seed(1)
    image, tokens = keras.Input((8, 8, 3), name="image"), keras.Input((None,), dtype="int32", name="tokens")
    seen = keras.layers.BatchNormalization()(keras.layers.Conv2D(4, 3, activation="relu")(image))
    seen = keras.layers.Dropout(0.5)(keras.layers.GlobalAveragePooling2D()(seen))
    read = keras.layers.LSTM(4)(keras.layers.Embedding(20, 4)(tokens))
    both = keras.layers.Concatenate()([seen, read])
    outputs = [
        keras.layers.Dense(3, activation="softmax", name="scores")(both),
        keras.layers.Dense(2, name="box")(both),
    ]
    return keras.Model([image, tokens], outputs)


def sequential():
    return keras.Sequential([keras.Input((4,), name="features"), keras.layers.Dense(3)])


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = keras.layers.Dense(2)

    def call(self, inputs):
        return self.dense(inputs)


class Affine(tf.Module):
    def __init__(self):
        self.weight = tf.Variable(np.arange(8, dtype=np.float32).reshape(4, 2))

    @tf.function(input_signature=[tf.TensorSpec([None, 4], name="x"), tf.TensorSpec([], name="gain")])
    def serve(self, x, gain):
        return {"y": x @ self.weight * gain, "total": tf.reduce_sum(x, 1)}


if __name__ == "__main__":
    folder, random = Path(sys.argv[1]), np.random.default_rng(0)
    model = two_heads()
    model.save(folder / "heads.keras")
    image, tokens = (
        random.normal(size=(4, 8, 8, 3)).astype("float32"),
        random.integers(0, 20, (4, 5), "int32"),
    )
    np.savez(folder / "data.npz", image=image, tokens=tokens)
    np.savez(folder / "expected.npz", *model([image, tokens]))
    sequential().save(folder / "legacy.h5")
    sequential().export(folder / "served")
    affine = Affine()
    tf.saved_model.save(affine, folder / "affine", signatures=affine.serve)
