"""What a variant can change. Each optimisation is one folder, and docs/architecture.md has an example.

`__init__.py` declares `TRAITS` and `Options`, and imports no torch, since the host reads it.
`find.py` has `find(site, options) -> Plan`. It may run the step, and leaves the model as it was.
`apply.py` has `apply(module, **step) -> Handle`, for each step of a plan. It imports only `runtime` and
other applying halves, since a recipe holds it.

`find.py` may also have:
- `count(proof) -> int | None`, a better proof than the calls of the plan's targets, and `NEVER_RAN`;
- `remark(proof) -> str`, a sentence for the report on what that step showed;
- `check(site, plan, apply)`, which calls `apply()`, for a change that can only be judged once it is made.
"""
