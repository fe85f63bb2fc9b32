import pytest

from fusebench.config.loading import load_config
from fusebench.errors import InputError


@pytest.mark.parametrize(
    ("preset", "override", "message"),
    [
        ("tf-autofuse", "device=npu:0", "Use engine ge"),
        ("tf-autofuse", "engine=ge", "only engine xla takes this key"),
        ("tf-autofuse", "model.params.token=1", "tokens"),
        ("tf-autofuse", "model.factory=null", "give 'saved_model' or 'factory'"),
        ("tf-autofuse-ge", "device=cpu", "Use engine xla"),
        ("tf-autofuse-ge", "dump_path=.", "add whole_graph and subgraph_dir"),
        ("tf-autofuse-ge", "capture=null", "needs 'capture'"),
        ("tf-autofuse-ge", "capture.dump_step=0,1", "dump_step"),
        ("tf-autofuse-ge", "replay.revision=26.2", "Did you mean '26.[01]'"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(preset, override, message):
    with pytest.raises(InputError, match=message):
        load_config(preset, [override])


def test_numbers_are_taken_where_a_release_or_an_iteration_is_meant():
    config = load_config("tf-autofuse-ge", ["replay.revision=26.0", "capture.dump_step=3"])
    assert (config.replay.revision, config.capture.dump_step) == ("26.0", "3")


def test_changing_one_measure_keeps_the_short_budget_of_a_group():
    assert load_config("tf-autofuse", ["measure.min_effect_pct=5"]).measure.budget_s == 4
