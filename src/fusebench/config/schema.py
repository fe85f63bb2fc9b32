"""The JSON Schema of a benchmark's config, for editors. It admits the short forms that the loader does."""

from typing import Any

from pydantic import TypeAdapter

from fusebench.config.benchmark import BenchmarkConfig
from fusebench.config.kind import kinds
from fusebench.config.sweep import Sweep


def benchmark_schema() -> dict[str, Any]:
    schema = BenchmarkConfig.model_json_schema()
    # The file's own name stands in for it.
    schema["required"].remove("name")
    schema["properties"]["sweep"] = TypeAdapter(Sweep).json_schema()
    models = schema["$defs"]
    names = models["OptimizationConfig"]["properties"]["name"]["enum"]
    optimizations = models["Variant"]["properties"]["optimizations"]
    short = [
        {"enum": names},
        {"type": "string", "pattern": ":"},
        {"type": "object", "propertyNames": {"enum": [*names, "function", "params"]}},
    ]
    optimizations["items"] = {"anyOf": [optimizations["items"], *short]}
    for model in ("Source", "Variant"):
        patches = models[model]["properties"]["patches"]
        patches["items"] = {"anyOf": [patches["items"], {"type": "string"}]}
    for model in ("WorkloadConfig", "Variant"):
        properties = models[model]["properties"]
        properties["env"]["additionalProperties"] = {"type": ["string", "number", "boolean"]}
        for name, kind in kinds().items():
            for key, field in kind.params.model_fields.items() if kind.params and kind.inline_params else ():
                properties[key] = {"description": f"For kind {name}. {field.description}"}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
