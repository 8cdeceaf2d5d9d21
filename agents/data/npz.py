"""Reads an array of an .npz file in parts, which `numpy.load` cannot do."""

import math
import zipfile

import numpy as np
from numpy.lib import format as npy

from mafqi.envs.errors import InputError
from mafqi.envs.game import Array


class ArrayReader:
    """Reading past the end of the stored bytes raises EOFError."""

    def __init__(self, archive: zipfile.ZipFile, member: str) -> None:
        self._stream = archive.open(member)
        try:
            is_version_1 = npy.read_magic(self._stream) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
            self.shape, self._is_column_major, self.dtype = read_header(self._stream)
            if self.dtype.hasobject:
                raise ValueError("it holds Python objects")
        except ValueError as error:
            name = member.removesuffix(".npy")
            raise InputError(f"{name} is not a plain array of numbers ({error}).") from None
        self.row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._position = 0
        self._whole_array: Array | None = None

    def read_all(self) -> Array:
        return self._read_shape(self.shape)

    def read_rows(self, count: int) -> Array:
        """The next `count` rows along the first axis, or those that remain."""
        start, self._position = self._position, min(self._position + count, self.shape[0])
        if not self._is_column_major:
            return self._read_shape((self._position - start, *self.shape[1:]))
        if self._whole_array is None:  # a row's elements are spread over the whole member
            self._whole_array = self.read_all()
        return self._whole_array[start : self._position].copy()

    def _read_shape(self, shape: tuple[int, ...]) -> Array:
        byte_count = math.prod(shape) * self.dtype.itemsize
        if len(data := bytearray(self._stream.read(byte_count))) != byte_count:
            raise EOFError
        return np.ndarray(shape, self.dtype, data, order="F" if self._is_column_major else "C")
