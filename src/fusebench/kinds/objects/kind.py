"""The files in which a program's model and its calls were saved."""

from pydantic import Field, model_validator

from fusebench.config.base import DeviceName, InputPath, Model, OutputPath, Text, problem
from fusebench.config.kind import Kind


class ModelOfProgram(Model):
    run: list[Text] = Field(min_length=1)
    """What follows `python`: a script, or -m and a module, and then the arguments."""
    cwd: InputPath
    """Where the program starts."""
    class_name: Text
    """The name of the model's class."""
    number: int = Field(1, ge=1)
    """Which of the models of that class, in the order of their first calls."""


class ObjectsParams(Model):
    model: InputPath | None = None
    """The pickled module, pipeline or callable. Loading it runs its code."""
    program: ModelOfProgram | None = None
    """In place of `model`: each worker runs this program up to the model's first call."""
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

    @model_validator(mode="after")
    def _check_origin(self) -> "ObjectsParams":
        if (self.model is None) == (self.program is None):
            raise problem("give either 'model' or 'program'.")
        return self


class Objects(Kind):
    params = ObjectsParams
    # Enough to show state.
    least_calls = 2
    private_calls = True
    packages = ("torch", "cloudpickle")
    position = 9


KIND = Objects()
