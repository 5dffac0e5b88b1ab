"""The matrices by which a checkpoint rotates its layers' inputs at run time."""

import hashlib
import math
from collections.abc import Iterable, Sequence

import torch
from safetensors import safe_open

from mxfp4_mm.integrations.checkpoints.scheme import Rotation, Scheme, refusal
from mxfp4_mm.integrations.checkpoints.tensors import missing
from mxfp4_mm.nn.rotation import check_rotation


def normalized(signs: torch.Tensor) -> torch.Tensor:
    """A Hadamard matrix is stored as its signs."""
    return signs.float() * (1 / math.sqrt(len(signs)))


def sylvester(size: int) -> torch.Tensor:
    """The signs of the usual Hadamard matrix, of the least power of two that is at least this size."""
    signs = torch.ones(1, 1, device="cpu")
    while len(signs) < size:
        signs = torch.kron(signs.new_tensor([[1, 1], [1, -1]]), signs)
    return signs


def digest(matrix: torch.Tensor) -> bytes:
    return hashlib.sha256(matrix.cpu().contiguous().numpy().data).digest()


class Rotations:
    """Read from a checkpoint's safetensors files. Layers whose matrices are equal get the same tensor."""

    def __init__(self, scheme: Scheme, files: Iterable[str]) -> None:
        self.scheme = scheme
        self.matrices: dict[str, torch.Tensor] = {}  # by their keys in the files
        self.shared: dict[tuple[Rotation, int], dict[int, str]] = {}  # A key for each distinct matrix of a size.
        distinct: dict[bytes, torch.Tensor] = {}
        for file in files if scheme.rotations else ():
            with safe_open(file, framework="pt") as reader:
                for key in reader.keys():  # noqa: SIM118
                    if rotation := scheme.rotation_stored_in(key):
                        matrix = as_applied(rotation, key, reader.get_tensor(key))
                        matrix = distinct.setdefault(digest(matrix), matrix)
                        self.matrices[key] = matrix
                        if rotation.shared.search(key):
                            self.shared.setdefault((rotation, len(matrix)), {}).setdefault(id(matrix), key)

    def matrix(self, names: Sequence[str], in_features: int) -> torch.Tensor | None:
        """The `rotation` of the linear layer that has these names, in float32 on the CPU. Do not write to it."""
        rotation = self.scheme.rotation(*names)
        keys = (f"{name}.{each.tensor}" for name in names for each in self.scheme.rotations)
        own = [key for key in keys if key in self.matrices]
        if stray := [key for key in own if self.scheme.rotation_stored_in(key) is not rotation]:
            raise refusal(f"it has {stray[0]}, and its quantization_config gives that layer no such rotation")
        if rotation is None:
            return None
        size = rotation.size or in_features
        found = own[:1] or [*self.shared.get((rotation, size), {}).values()]
        if len(found) != 1:
            raise missing([f"{names[0]}.{rotation.tensor}"])
        matrix = self.matrices[found[0]]
        if len(matrix) != size:
            raise refusal(f"{found[0]} has shape {list(matrix.shape)}, where its config gives blocks of {size}")
        try:
            check_rotation(f"the rotation of {names[0]}", matrix, in_features)
        except ValueError as error:
            raise refusal(str(error)) from None
        return matrix

    def common(self, layers: Iterable[Sequence[str]], in_features: int) -> torch.Tensor | None:
        """The one matrix of linear layers that run as one, such as a stack's experts. Each comes as its names."""
        (first, matrix), *rest = [(names[0], self.matrix(names, in_features)) for names in layers]
        for name, other in rest:
            if other is not matrix:
                raise refusal(f"it rotates the inputs of {first} and {name} differently, and they run as one layer")
        return matrix


def as_applied(rotation: Rotation, key: str, stored: torch.Tensor) -> torch.Tensor:
    if stored.ndim != 2 or len(stored) != stored.shape[1] or not len(stored):
        raise refusal(f"{key} has shape {list(stored.shape)}, and a rotation is square")
    if rotation.is_hadamard and not (stored.abs() == 1).all():
        raise refusal(f"{key} holds other values than 1 and -1, though its config makes it a Hadamard matrix")
    if not rotation.is_hadamard and not (stored.is_floating_point() and stored.isfinite().all()):
        raise refusal(f"{key} must hold finite floats, as its config makes it a matrix that is applied as it is")
    matrix = normalized(stored) if rotation.is_hadamard else stored.to(torch.float32, copy=True)
    return (matrix.T if rotation.transposed else matrix).contiguous()
