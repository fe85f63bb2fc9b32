import pytest

from fusebench.worker.backends import create_backend
from tests.worker.optimizations import contract
from tests.worker.optimizations.on_card import DEVICE


@pytest.fixture(scope="module", params=contract.entries_for(DEVICE), ids=contract.label)
def case(request):
    create_backend(DEVICE)
    return contract.Case(request.param, DEVICE)


# The guards are the same on every device. These uses are the ones that a device's own code can fail.
ON_THE_DEVICE = {"other_shapes", "loading_weights", "another_type_or_device", "keeping_outputs"}
USES = [pytest.param(use, marks=[pytest.mark.long] * (use not in ON_THE_DEVICE)) for use in contract.USES]


@pytest.mark.parametrize("use", USES)
def test_a_recipe_gives_the_plain_models_answer(case, use):
    contract.check_use(case, use)


def test_a_recipe_is_its_variant_leaves_the_checkpoint_plain_and_can_be_removed(case):
    contract.check_state_and_removal(case)
