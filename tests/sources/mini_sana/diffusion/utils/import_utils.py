from importlib.util import find_spec

import importlib_metadata

if find_spec("triton"):
    raise ValueError(f"triton {importlib_metadata.version('triton')} cannot be used here")
