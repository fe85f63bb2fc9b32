from pathlib import Path

import pytest

from fusebench.benchmark.sides import on_common_rows
from fusebench.config.kind import kind_of
from fusebench.config.loading import config_from_data, load_config
from fusebench.errors import InputError
from fusebench.measure.side import Side

GENERATE = {"kind": "generate", "model": "owner/name"}


def config(workload, variant=None, **rest):
    variants = [{"name": "v", **(variant or {})}]
    return config_from_data({"name": "n", "workload": workload, "variants": variants, **rest})


@pytest.mark.parametrize(
    ("workload", "rest", "cause"),
    [
        ({"kind": "generate"}, {}, "needs 'model'"),
        ({"kind": "train"}, {}, "needs 'model' or 'factory'"),
        ({"kind": "train", "model": "a/b", "factory": "a:b"}, {}, "not both"),
        (GENERATE | {"model": "./absent"}, {}, "absent does not exist"),
        (GENERATE | {"ranks": 0}, {}, "ranks"),
        (GENERATE | {"params": {"new_tokens": 1}}, {}, "new_tokens"),
        (GENERATE, {"variant": {"params": {"new_tokens": 8}}}, "same tokens"),
        (GENERATE, {"accuracy": {"min_ssim": 0.9}}, "only kind pipeline"),
        (GENERATE, {"flow": "tune", "measure": {"metric": "peak_memory_bytes"}}, "tune is about time"),
        (GENERATE, {"flow": "tune", "tune": {"allow": "lossy"}}, "max_kl"),
    ],
)
def test_a_config_that_cannot_work_is_refused(workload, rest, cause):
    with pytest.raises(InputError, match=cause):
        config(workload, **rest)


def test_the_sides_share_the_rows_that_divide_both_batches():
    workload = GENERATE | {"params": {"prompts": list("abcd")}}
    four, six = (
        Side(name, "generate", Path(), params=kind_of("generate").complete(workload["params"] | more))
        for name, more in (("a", {}), ("b", {"batch": 6}))
    )
    assert [(one.name, one.settings["rows"]) for one in on_common_rows(four, six)] == [
        ("a for b", 2),
        ("b", 2),
    ]
    assert on_common_rows(four, four) is None


def test_a_models_folder_is_found_beside_its_config(tmp_path):
    (tmp_path / "weights").mkdir()
    (tmp_path / "job.yaml").write_text("{workload: {kind: generate, model: weights}, variants: [{name: v}]}")
    assert load_config(tmp_path / "job.yaml").workload.model == str(tmp_path / "weights")
