import random

import pytest

from fusebench.errors import InputError
from fusebench.profiles.analysis import analyze
from fusebench.profiles.tables import nanoseconds
from tests.profiles.captures import kernel_rows, ops_of, write_csv

ROWS = kernel_rows([("矩阵乘", 1234.5, {"Input Shapes": '"2,3;3,4"'}), ("Add", 53.741), ("Add", 0.25)])
EXPECTED = {"矩阵乘": (1, 1234.5), "Add": (2, 53.991)}


def durations(*cells):
    return [row | {"Duration(us)": cell} for row, cell in zip(ROWS, cells, strict=True)]


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (ROWS, {"encoding": "utf-8-sig"}),
        (ROWS, {"encoding": "gbk"}),
        (ROWS, {"encoding": "utf-16", "delimiter": "\t"}),
        (ROWS, {"lineterminator": "\r"}),
        (durations("1234,5", "53,741", "0,25"), {"delimiter": ";"}),
        (durations("1.234,5", "53,741", "0,25"), {"delimiter": ";"}),
        (durations("1,234.5", "5.3741E+01", " .25 "), {}),
        ([{f" {title.upper()}": cell for title, cell in reversed(row.items())} for row in ROWS], {}),
    ],
)
def test_a_file_saved_again_gives_the_same_result(tmp_path, rows, options):
    analysis = analyze(write_csv(tmp_path / "before.csv", rows, **options))
    assert (ops_of(analysis), analysis.gaps) == (EXPECTED, [])
    assert analysis.devices[0].all_steps.total_us == pytest.approx(1290.491)
    assert analysis.devices[0].by_shape[0].detail == "2,3;3,4"


@pytest.mark.parametrize("label", ["Total,,,,", ",,,,", ",合计,,,", ",,,,Sum of all", ",Gesamt,,,"])
def test_a_title_blank_rows_and_a_sum_are_not_kernels(tmp_path, label):
    path = write_csv(tmp_path / "kernel_details.csv", ROWS)
    header, *rows = path.read_text().splitlines()
    path.write_text("\n".join(["[1] 算子表,,,", "", header, ",,,,,,", *rows, "", f"{label},1288.491,"]))
    analysis = analyze(path)
    assert (ops_of(analysis), analysis.gaps) == (EXPECTED, [])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (("1,234", "53,741", "7"), r"line 2: '1,234' under 'Duration\(us\)' is ambiguous"),
        (("1,5", "2.5", "7"), "both decimal commas"),
        (("1", "#DIV/0!", "7"), "line 3: '#DIV/0!'.* is not a number"),
    ],
)
def test_a_doubtful_number_is_named(tmp_path, cells, message):
    with pytest.raises(InputError, match=message):
        analyze(write_csv(tmp_path / "kernel_details.csv", durations(*cells), delimiter=";"))


def test_rounded_timestamps_keep_the_totals_and_give_no_breakdown(tmp_path):
    analysis = analyze(
        write_csv(tmp_path / "k.csv", [row | {"Start Time(us)": "1.73641E+15"} for row in ROWS])
    )
    assert (ops_of(analysis), analysis.devices[0].all_steps) == (EXPECTED, None)
    assert "rounded the timestamps" in analysis.notes[0]


def test_a_duration_cut_short_is_not_counted(tmp_path):
    path = write_csv(tmp_path / "k.csv", durations(1, 2, 789))
    path.write_text(path.read_text().partition("789,")[0] + "7")
    analysis = analyze(path)
    assert (analysis.devices[0].kernel_total_us, analysis.devices[0].ops_whole) == (3, False)


def test_a_name_far_down_a_file_is_read_as_utf8(tmp_path):
    rows = kernel_rows([*[("Add", 1)] * 6000, ("矩阵乘", 2)])
    assert ops_of(analyze(write_csv(tmp_path / "k.csv", rows))) == {"Add": (6000, 6000), "矩阵乘": (1, 2)}


def test_a_gbk_name_far_down_a_file_is_read_also_in_a_row_that_is_cut(tmp_path):
    rows = kernel_rows([*[("Add", 1)] * 2000, ("矩阵乘", 2, {"Block Dim": 8, "Stream ID": 1})])
    path = write_csv(tmp_path / "k.csv", rows, "gbk")
    path.write_bytes(path.read_bytes().rstrip()[:-2])
    analysis = analyze(path)
    assert ops_of(analysis) == {"Add": (2000, 2000), "矩阵乘": (1, 2)}
    assert analysis.gaps == ["k.csv: 1 cut-off or damaged row, the first at line 2002."]


def test_a_row_past_the_limit_is_refused(tmp_path):
    with pytest.raises(InputError, match="longer than 4 MB"):
        analyze(write_csv(tmp_path / "k.csv", kernel_rows([("Add", 1), ("x" * (9 << 20), 1)])))


def test_timestamps_keep_every_nanosecond():
    stamps = [
        "1736408883704643.212",
        "1699529622790614.8",
        "1736408883704643,001",
        12,
        0.5,
        "",
        "1e999",
        None,
    ]
    assert nanoseconds(stamps).tolist() == [
        1736408883704643212,
        1699529622790614800,
        1736408883704643001,
        12000,
        500,
        -1,
        -1,
        -1,
    ]


def test_any_damage_gives_a_result_or_a_message(tmp_path):
    path, chance = write_csv(tmp_path / "kernel_details.csv", ROWS), random.Random(4)
    clean, read = path.read_bytes(), 0
    for _ in range(200):
        data = bytearray(clean)
        for _ in range(3):
            data[chance.randrange(len(data))] = chance.choice(b'\0\xff",;\n-e9.')
        path.write_bytes(data)
        try:
            read += analyze(path).devices[0].kernel_count <= 3
        except InputError as error:
            assert "kernel_details.csv" in str(error)
    assert read > 80
