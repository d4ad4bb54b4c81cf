"""Lets a matrix that was rounded with error feedback recognize the floats that it was made from.

Its codes are not the nearest ones, so those floats look like any large update. A checksum of both
therefore replaces the last bit of its first scales, which moves their weights by an eighth of a
step at most. There it goes wherever the weight goes, and takes no room.
"""

import hashlib

import torch
from torch import Tensor

from remotetensor.weights.quantized.packing import Blocks

_BITS = 32
BLOCKS_NEEDED = 2 * _BITS


def signed(matrix: Blocks, original: Tensor) -> Blocks:
    if torch.equal(matrix.values(original.dtype), original):
        return matrix
    # The checksum is of bfloat16 values, and a float16 checkpoint would round to other ones.
    bits = torch.cat([_checksum(matrix, x) for x in (original, original.half())])
    scales = _unsigned_scales(matrix)
    scales[:BLOCKS_NEEDED] |= bits
    return matrix._replace(scales=scales.view(torch.bfloat16).view_as(matrix.scales))


def is_signed_by(matrix: Blocks, values: Tensor) -> bool:
    if matrix.format.name != "int4" or matrix.scales.numel() < BLOCKS_NEEDED:
        return False
    bits = matrix.scales.flatten()[:BLOCKS_NEEDED].view(torch.int16) & 1
    # Tiny weights are all zeros in float16.
    return bool((bits.view(2, _BITS) == _checksum(matrix, values)).all(1).any() and values.any())


def _unsigned_scales(matrix: Blocks) -> Tensor:
    scales = matrix.scales.flatten().view(torch.int16).clone()
    scales[:BLOCKS_NEEDED] &= ~1
    return scales


def _checksum(matrix: Blocks, values: Tensor) -> Tensor:
    assert matrix.offsets is not None
    digest = hashlib.sha256()
    for part in (values.bfloat16(), matrix.codes, _unsigned_scales(matrix), matrix.offsets):
        digest.update(part.contiguous().flatten().view(torch.uint8).numpy().data)
    return torch.tensor([byte & 1 for byte in digest.digest()], dtype=torch.int16, device="cpu")
