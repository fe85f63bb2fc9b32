from . import profiler  # noqa: F401
from .options import AiCMetrics, ExportType, ProfilerActivity, ProfilerLevel, _ExperimentalConfig  # noqa: F401
from .options import Schedule as schedule  # noqa: F401
from .profiler import profile, tensorboard_trace_handler  # noqa: F401
