"""The kinds of device. Each is a module, named as in `device:`, with `create(device) -> Backend`."""

from importlib import import_module

from .base import Backend


def create_backend(device: str) -> Backend:
    backend: Backend = import_module(f".{device.partition(':')[0]}", __name__).create(device)
    return backend
