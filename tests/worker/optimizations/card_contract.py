import pytest

from fusebench.worker.backends import create_backend
from tests.worker.optimizations import contract
from tests.worker.optimizations.on_card import DEVICE


@pytest.fixture(scope="module", params=contract.entries_for(DEVICE), ids=contract.label)
def case(request):
    create_backend(DEVICE)
    return contract.Case(request.param, DEVICE)


@pytest.mark.parametrize("use", contract.USES)
def test_a_recipe_gives_the_plain_models_answer(case, use):
    contract.check_use(case, use)


def test_a_recipe_is_its_variant_leaves_the_checkpoint_plain_and_can_be_removed(case):
    contract.check_state_and_removal(case)
