"""Reading npy files that may be damaged or hold a pickle."""

from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib.format import open_memmap

from fusebench.dumps.dtypes import Array
from fusebench.errors import InputError
from fusebench.files import reading


def load_npy(path: Path) -> Array:
    """Loads an array of numbers. A large file stays mapped; a small one is read, to free its descriptor."""
    try:
        with reading(path):
            mapped = open_memmap(path, "r")
    except (ValueError, TypeError, SyntaxError, TokenError, OverflowError, RecursionError) as error:
        cause = f"truncated, pickled or not an npy file ({' '.join(str(error).split())[:100]})"
        if "Python objects" in str(error):
            cause = "holds pickled Python objects, which could run code, so it was not loaded"
        raise InputError(f"{path}: {cause}. Save a plain array of numbers with numpy.save.") from None
    if mapped.dtype.kind not in "biufc":
        raise InputError(
            f"{path}: its dtype {mapped.dtype.str} is not a number type. "
            "NumPy cannot save bfloat16 or fp8 by name; cast such a tensor to float32 first."
        )
    return np.asarray(mapped) if mapped.nbytes > 1 << 20 else np.array(mapped)
