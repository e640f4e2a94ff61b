"""Rounding one matrix for ONNX Runtime's operator MatMulNBits. Matrices are [output, input]."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from airflow_edge_provider.agent.drivers.onnxruntime.quantize.rounding import round_dense

_HIGHEST = 15  # of a 4-bit code
_SHARES = (1.03, 1.0, 0.97, 0.94, 0.9, 0.86, 0.82, 0.76)  # of a block's range, which its levels may span
_VALUES_AT_ONCE = 1 << 16  # so that the search for scales stays in the processor's cache
_TINY = 1e-30
_LOUDEST = 3  # times the median token's norm


class Rounded(NamedTuple):
    bits: int
    codes: np.ndarray  # uint8, as [output, block, input]
    scales: np.ndarray  # as [output, block, 1]
    zeros: np.ndarray | None  # the code for zero, in the same form. With 8 bits it is 128.

    def values(self, inputs: int) -> np.ndarray:
        levels = self.codes - (np.float32(128) if self.zeros is None else self.zeros.astype(np.float32))
        return (levels * self.scales).reshape(len(levels), -1)[:, :inputs]

    def packed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """The codes, the scales and the zeros, as the file holds them."""
        scales = self.scales[..., 0].astype(np.float16)
        if self.zeros is None:
            return self.codes, scales, None
        return _two_in_a_byte(self.codes), scales, _two_in_a_byte(self.zeros[..., 0])


def to_8_bits(weight: np.ndarray, block: int) -> Rounded:
    blocks = _in_blocks(weight, block)
    scales = _as_stored(np.abs(blocks).max(2, keepdims=True) / 127)
    return Rounded(8, np.clip(np.rint(blocks / scales) + 128, 0, 255).astype(np.uint8), scales, None)


def to_4_bits(weight: np.ndarray, block: int, moments: np.ndarray) -> Rounded:
    """So that the errors cancel on inputs with these moments."""
    blocks, loudness = _in_blocks(weight, block), _in_blocks(np.diagonal(moments)[None], block)
    loudness = (loudness / loudness.max(2, keepdims=True)).astype(np.float32)
    parts = np.array_split(blocks, min(len(blocks), blocks.size // _VALUES_AT_ONCE + 1))
    scales, zeros = map(np.concatenate, zip(*(_best_grid(part, loudness) for part in parts), strict=True))

    def by_weight(array: np.ndarray) -> np.ndarray:
        return np.broadcast_to(array, blocks.shape).reshape(len(blocks), -1)[:, : weight.shape[1]]

    # Moved so that every block's levels run from -8 to 7. That changes no error.
    centred = by_weight(blocks + (zeros - 8) * scales)
    levels = round_dense(centred, by_weight(scales), moments[None], -8, 7)
    return Rounded(4, _in_blocks(levels + 8, block).astype(np.uint8), scales, zeros.astype(np.uint8))


def moments_of(inputs: np.ndarray) -> np.ndarray:
    """The mean products of a layer's inputs, given as [token, input]. The matrix has an inverse."""
    rows = inputs.astype(np.float32)
    # A text's first token can be thousands of times louder than the others, and would drown them.
    norms = np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), _TINY)
    rows *= np.minimum(1, _LOUDEST * np.median(norms) / norms)
    moments = (rows.T @ rows).astype(np.float64) / len(rows)
    energies = np.diagonal(moments)
    # Few tokens show correlations by chance, and other text has others.
    doubt = 0.01 + len(energies) / len(rows)
    return moments + np.diag(doubt * (energies / 2 + 5 * np.median(energies)) + _TINY)


def _best_grid(blocks: np.ndarray, loudness: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each block's scale and zero, where clipping and rounding together lose least on the loud inputs."""
    low, high = blocks.min(2, keepdims=True, initial=0), blocks.max(2, keepdims=True, initial=0)
    scales, zeros, least = np.ones_like(low), np.zeros_like(low), np.full_like(low, np.inf)
    for share in _SHARES:
        scale = _as_stored((high - low) * (share / _HIGHEST))
        zero = np.clip(np.rint(_HIGHEST / 2 - (high + low) / 2 / scale), 0, _HIGHEST)
        exact = blocks / scale
        exact -= np.clip(np.rint(exact), -zero, _HIGHEST - zero)
        error = np.einsum("obi,obi,bi->ob", exact, exact, loudness[0])[..., None] * scale**2
        better = error < least
        scales[better], zeros[better], least[better] = scale[better], zero[better], error[better]
    return scales, zeros


def _as_stored(scales: np.ndarray) -> np.ndarray:
    """The file holds scales in 16 bits, which saves half a bit for each weight."""
    return np.maximum(scales.astype(np.float16), np.finfo(np.float16).smallest_subnormal).astype(np.float32)


def _in_blocks(rows: np.ndarray, block: int) -> np.ndarray:
    padded = np.pad(np.ascontiguousarray(rows), ((0, 0), (0, -rows.shape[1] % block)))
    return padded.reshape(len(rows), -1, block)


def _two_in_a_byte(codes: np.ndarray) -> np.ndarray:
    even = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, codes.shape[-1] % 2)])
    return even[..., ::2] | even[..., 1::2] << 4
