"""All that runs inside the measured process.

It can run under any interpreter that has the model's own packages. So it uses relative imports only,
imports nothing else of fusebench, needs no pydantic, and imports torch only when the workload does.
"""
