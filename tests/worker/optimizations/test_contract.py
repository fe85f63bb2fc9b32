import pytest

from fusebench.worker.optimizations.traits import traits_of
from tests.worker.optimizations import contract


@pytest.fixture(scope="module", params=contract.entries_for("cpu"), ids=contract.label)
def case(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if traits_of(request.param[0]).get("runtime"):
            yield contract.Case(request.param, "cpu", tmp_path_factory.mktemp("built"))
        else:
            contract.without_inductor(patch)
            yield contract.Case(request.param, "cpu")


@pytest.mark.parametrize("use", contract.USES)
def test_a_recipe_gives_the_plain_models_answer(case, use):
    contract.check_use(case, use)


def test_a_recipe_is_its_variant_leaves_the_checkpoint_plain_and_can_be_removed(case):
    contract.check_state_and_removal(case)
