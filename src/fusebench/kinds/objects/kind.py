"""The files in which a program's model and its calls were saved."""

from pydantic import Field

from fusebench.config.base import DeviceName, InputPath, Model, OutputPath, Text
from fusebench.config.kind import Kind


class ObjectsParams(Model):
    model: InputPath
    """The pickled module, pipeline or callable. Loading it runs its code."""
    calls: InputPath
    """The pickled calls, which are timed and checked in turn."""
    entry: Text = "__call__"
    """The method that is called, such as generate."""
    module: Text = ""
    """The attribute that holds the module to optimise, such as unet. By default, the object itself."""
    saved_on: DeviceName = "cpu"
    """Tensors that were saved on this device are loaded on the run's."""
    import_path: list[OutputPath] = Field(default_factory=list)
    """Folders of the Python files that the pickles name."""


class Objects(Kind):
    params = ObjectsParams
    # Enough to show state.
    least_calls = 2
    packages = ("torch", "cloudpickle")
    position = 9


KIND = Objects()
