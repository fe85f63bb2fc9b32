import pandas as pd

from fusebench.benchmark.explanation import _by_shape
from fusebench.profiles.explaining.steps import StepProfile


def profile(*calls):
    rows = [(step, name, shapes, "float", 1, us) for step in range(3) for name, shapes, us in calls]
    table = pd.DataFrame(rows, columns=["step", "op_type", "shapes", "dtypes", "count", "us"])
    return StepProfile("host", 3, table, table, None, None, 0)


def test_a_named_operator_that_one_side_lacks_is_split_by_shape_and_the_others_are_left_out():
    before = profile(("mm", "4,4", 9.0), ("pow", "8", 5.0), ("pow", "", 2.0))
    rows = _by_shape([([before], [profile(("mm", "4,4", 8.0))])] * 3, ["pow"], uneven=False)
    assert [(row["op_type"], row["shapes"], row["saving_us"], row["variant_count"]) for row in rows] == [
        ("pow", "8", 5, 0),
        ("pow", "", 2, 0),
    ]
