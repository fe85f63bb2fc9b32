"""The kinds of workload. Each is one folder, whose name is the kind's. docs/architecture.md has an example.

The host reads these files, and they import no torch:
- `kind.py` has `KIND`, a `config.kind.Kind`: the parameters, the defaults and the rules for a config;
- `assets.py`, if there is one, has `fetch(params, model, python)`, which returns both with local paths;
- `scores.py` has `scores(pairs, limits, precision, drift)`, the figures by which outputs are judged;
- `judge.py` has `check` and `Watch`, if the kind compares its outputs itself, before and during the timing;
- `launcher.py` has `LAUNCHER`, a `measure.launcher.Launcher`, if a step does not run inside the worker;
- `export.py` has `write`, which adds files to the run's folder for each timed variant.

`build.py` has `build(request) -> Workload`. It runs in the worker, and so do the folder's other files. They
import only each other and `worker`, by relative imports.
"""
