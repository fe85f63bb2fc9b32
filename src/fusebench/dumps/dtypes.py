"""GE's data types: their two numberings, and how their bytes become numbers."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class DType:
    name: str
    file_number: int
    """In dump headers and in the `dtype` field of graph files."""
    ge_number: int
    """In C++ (`ge::DataType`): what `execute_graph` and attributes such as `dst_type` take."""
    bits: int | None = None
    """None when the bytes have no known reading as numbers."""
    npy: str | None = None
    """The NumPy type that it is saved as, which holds every value exactly."""
    ml_dtype: str | None = None
    """The type in ml_dtypes that has the device's bytes, where NumPy has none."""

    @property
    def stored(self) -> Any:
        """Returns the NumPy type of the device's own bytes, or None."""
        if self.ml_dtype is None:
            return None
        # Importing it can take as long as converting a gigabyte.
        import ml_dtypes

        return getattr(ml_dtypes, self.ml_dtype)

    @cached_property
    def is_plain(self) -> bool:
        """Tells whether the device's bytes are already those of the npy."""
        return self.npy is not None and np.dtype(self.npy).itemsize * 8 == self.bits

    def byte_size(self, elements: int) -> int | None:
        return None if self.bits is None else (elements * self.bits + 7) // 8


DTYPES = (
    DType("DT_UNDEFINED", 0, 28, 8, "i1"),
    DType("DT_FLOAT", 1, 0, 32, "<f4"),
    DType("DT_FLOAT16", 2, 1, 16, "<f2"),
    DType("DT_INT8", 3, 2, 8, "i1"),
    DType("DT_UINT8", 4, 4, 8, "u1"),
    DType("DT_INT16", 5, 6, 16, "<i2"),
    DType("DT_UINT16", 6, 7, 16, "<u2"),
    DType("DT_INT32", 7, 3, 32, "<i4"),
    DType("DT_INT64", 8, 9, 64, "<i8"),
    DType("DT_UINT32", 9, 8, 32, "<u4"),
    DType("DT_UINT64", 10, 10, 64, "<u8"),
    DType("DT_BOOL", 11, 12, 8, "?"),
    DType("DT_DOUBLE", 12, 11, 64, "<f8"),
    DType("DT_STRING", 13, 13),
    DType("DT_DUAL_SUB_INT8", 14, 14, 8, "i1"),
    DType("DT_DUAL_SUB_UINT8", 15, 15, 8, "u1"),
    DType("DT_COMPLEX64", 16, 16, 64, "<c8"),
    DType("DT_COMPLEX128", 17, 17, 128, "<c16"),
    DType("DT_QINT8", 18, 18, 8, "i1"),
    DType("DT_QINT16", 19, 19, 16, "<i2"),
    DType("DT_QINT32", 20, 20, 32, "<i4"),
    DType("DT_QUINT8", 21, 21, 8, "u1"),
    DType("DT_QUINT16", 22, 22, 16, "<u2"),
    DType("DT_RESOURCE", 23, 23),
    DType("DT_STRING_REF", 24, 24),
    DType("DT_DUAL", 25, 25),
    DType("DT_VARIANT", 26, 26),
    DType("DT_BF16", 27, 27, 16, "<f4", "bfloat16"),
    DType("DT_INT4", 28, 29, 4, "i1"),
    DType("DT_UINT1", 29, 30, 1, "u1"),
    DType("DT_INT2", 30, 31),
    DType("DT_UINT2", 31, 32),
    DType("DT_COMPLEX32", 32, 33, 32, "<c8"),
    DType("DT_HIFLOAT8", 33, 34, 8, "<f8"),
    DType("DT_FLOAT8_E5M2", 34, 35, 8, "<f8", "float8_e5m2"),
    DType("DT_FLOAT8_E4M3FN", 35, 36, 8, "<f8", "float8_e4m3fn"),
    DType("DT_FLOAT8_E8M0", 36, 37, 8, "<f8"),
    DType("DT_FLOAT6_E3M2", 37, 38),
    DType("DT_FLOAT6_E2M3", 38, 39),
    DType("DT_FLOAT4_E2M1", 39, 40, 4, "<f8"),
    DType("DT_FLOAT4_E1M2", 40, 41, 4, "<f8"),
    DType("DT_HIFLOAT4", 41, 42),
)
BY_NAME = {dtype.name: dtype for dtype in DTYPES}
BY_FILE_NUMBER = {dtype.file_number: dtype for dtype in DTYPES}
BY_GE_NUMBER = {dtype.ge_number: dtype for dtype in DTYPES}


def decode(raw: Array, dtype: DType, elements: int) -> Array:
    """Returns the first `elements` values in the bytes `raw`, flat and of type `dtype.npy`."""
    assert dtype.npy, "only a type with a known reading can be decoded"
    raw = raw[: dtype.byte_size(elements)]
    if dtype.is_plain:
        return raw.view(dtype.npy)
    if dtype.name == "DT_BF16":
        widened: Array = np.left_shift(raw.view("<u2"), 16, dtype="<u4")
        return widened.view("<f4")
    if dtype.name == "DT_COMPLEX32":
        return raw.view("<f2").astype("<f4").view("<c8")
    if dtype.name == "DT_UINT1":
        return np.unpackbits(raw, count=elements)
    values: Array = _byte_values(dtype)[raw]
    return values.reshape(-1)[:elements]


def to_device(array: Array, dtype: DType) -> Array:
    """Converts an npy's array to the bytes that the device expects, or raises ValueError."""
    if not dtype.is_plain and dtype.stored is None:
        raise ValueError(f"{dtype.name} cannot be rebuilt from its values")
    with np.errstate(all="ignore"):
        converted: Array = np.asarray(array.astype(dtype.stored or dtype.npy, order="C"))
        if not np.array_equal(converted.astype(array.dtype), array, equal_nan=array.dtype.kind in "fc"):
            raise ValueError(f"its {array.dtype} values are not {dtype.name} values")
    return converted


@cache
def _byte_values(dtype: DType) -> Array:
    """Returns the one or two values that each of the 256 bytes holds."""
    codes = np.arange(256, dtype=np.uint8)
    if dtype.stored is not None:
        return codes.view(dtype.stored).astype(np.float32).astype(dtype.npy)  # type: ignore[no-any-return]
    if dtype.name == "DT_HIFLOAT8":
        return np.array([_hifloat8(code) for code in range(256)])
    if dtype.name == "DT_FLOAT8_E8M0":
        return np.array([2.0 ** (code - 127) for code in range(255)] + [math.nan])
    sizes = {
        "DT_FLOAT4_E2M1": [0.0, 0.5, 1, 1.5, 2, 3, 4, 6],
        "DT_FLOAT4_E1M2": [step / 4 for step in range(8)],
    }.get(dtype.name)
    nibbles = np.array([*sizes, *(-size for size in sizes)] if sizes else [*range(8), *range(-8, 0)])
    # The low half of a byte comes first, as CANN's aclnnConvertWeightToINT4Pack packs it.
    return np.stack([nibbles[codes & 15], nibbles[codes >> 4]], axis=1).astype(dtype.npy)


def _hifloat8(code: int) -> float:
    """Decodes a sign, a prefix for the exponent's width, a signed exponent with a hidden 1, a mantissa."""
    sign, bits = (-1.0 if code & 0x80 else 1.0), f"{code & 0x7F:07b}"
    if bits == "1101111":
        return sign * math.inf
    for prefix, width in (("11", 4), ("10", 3), ("01", 2), ("001", 1), ("0001", 0)):
        if bits.startswith(prefix):
            exponent, mantissa = bits[len(prefix) :][:width], bits[len(prefix) + width :]
            power = int("1" + exponent[1:], 2) * (-1 if exponent[0] == "1" else 1) if width else 0
            return sign * math.ldexp(int("1" + mantissa, 2), power - len(mantissa))
    if code & 7:
        return sign * math.ldexp(1, (code & 7) - 23)
    return math.nan if code else 0.0
