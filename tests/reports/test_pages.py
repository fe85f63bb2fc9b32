"""Every kind of report in Chromium, as a colleague would use it."""

import csv
import os
import shutil
from unittest.mock import patch

import pytest

from fusebench import jobs, runs
from fusebench.profiles.analysis import analyze_into
from fusebench.render.document import Chart, Column, Document, Marked, Section, Table, Text
from fusebench.render.html import write_html
from fusebench.reports.profile_charts import waterfall
from tests.conftest import require
from tests.reports.pages import stored_pages

KINDS = [*jobs.JOBS, "trend", "index"]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pages(tmp_path_factory, corpus):
    home = tmp_path_factory.mktemp("pages")
    with patch.dict(os.environ, FUSEBENCH_HOME=str(home)):
        found = stored_pages(home)
        run_dir = runs.start_run("analyze", "ascend", {})
        analyze_into(corpus / "torch_npu" / "text-level1-2rank" / "rank0_ascend_pt", run_dir)
        runs.finish_run(run_dir)
        jobs.write_reports(run_dir)
    return found | {"analyze": run_dir / runs.HTML}


@pytest.fixture(scope="module")
def browser():
    require(shutil.which("chromium"), "chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    contexts, faults = [], []

    def visit(path, fragment="", phone=False):
        size = {"width": 390 if phone else 1200, "height": 800}
        contexts.append(browser.new_context(offline=True, viewport=size, has_touch=phone, is_mobile=phone))
        page = contexts[-1].new_page()
        page.set_default_timeout(90_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: faults.append(message.text) if message.type == "error" else None)
        page.on("request", lambda one: faults.append(one.url) if one.url.startswith("http") else None)
        page.goto(path.as_uri() + fragment)
        page.wait_for_selector("body[data-ready]")
        return page

    yield visit
    for context in contexts:
        context.close()
    assert faults == []


def point_at(page, chart, trace, at):
    """Move the mouse onto a marker or the middle of a bar."""
    chart.scroll_into_view_if_needed()
    x, y = chart.evaluate(
        """(chart, [trace, at]) => {
            const { xaxis, yaxis } = chart._fullLayout, data = chart.data[trace];
            const box = chart.getBoundingClientRect();
            const x = data.base ? data.base[at] + data.x[at] / 2 : data.x[at];
            return [box.x + xaxis._offset + xaxis.d2p(x), box.y + yaxis._offset + yaxis.d2p(data.y[at])];
        }""",
        [trace, at],
    )
    page.mouse.move(x, y)
    chart.locator(".hovertext").first.wait_for()
    return x, y


@pytest.mark.parametrize("kind", KINDS)
def test_a_page_sent_alone_fits_both_widths_and_its_tables_sort_by_keyboard(pages, visit, tmp_path, kind):
    page = visit(shutil.copy(pages[kind], tmp_path / "alone.html"))
    if kind != "index":
        assert page.locator(".text > strong").get_by_text("Next", exact=True).first.bounding_box()["y"] < 700
    assert page.locator(".table").count() == page.get_by_text("Save as CSV").count() > 0
    for width, word, order in ((1200, "wide", "first"), (390, "narrow", "last")):
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_selector(f"body[data-drawn={word}]")
        assert page.evaluate("document.documentElement.scrollWidth") == width
        drawn = page.evaluate(
            "[...document.querySelectorAll('.chart')].map((one) => one._fullLayout._size.w)"
        )
        assert min(drawn, default=width) >= width / 2
        header = getattr(page.locator("th"), order)
        header.locator(".dt-column-order").press("Enter")
        header.and_(page.locator("[aria-sort]")).wait_for()
        if page.locator("body > nav").count():
            assert 0 <= page.locator("body > nav").bounding_box()["y"] < 200


def swipe_up(page, x, y):
    touch = page.context.new_cdp_session(page)
    for at, kind in enumerate(["touchStart", *["touchMove"] * 4]):
        touch.send(
            "Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x + at, "y": y - 30 * at}]}
        )
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.long
def test_on_a_phone_a_swipe_scrolls_the_page_and_a_row_is_seen_whole(pages, visit, kind):
    page = visit(pages[kind], phone=True)
    assert (
        page.evaluate(
            "Math.max(...[...document.querySelectorAll('td')].map((td) => td.getBoundingClientRect().right))"
        )
        <= 390
    )
    page.add_style_tag(content="body { padding-bottom: 900px }")
    target = page.locator(".chart .nsewdrag" if page.locator(".chart").count() else "td").first
    target.evaluate("(target) => target.scrollIntoView({ block: 'center' })")
    box, before = target.bounding_box(), page.evaluate("scrollY")
    swipe_up(page, box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    page.wait_for_function("(before) => scrollY > before + 40", arg=before, timeout=20_000)


def test_on_a_phone_figures_are_whole_and_labels_keep_what_tells_them_apart(visit, tmp_path):
    names = [f"a-model-with-a-long-name-height={size},width=1024-fused-and-compiled" for size in (8, 16)]
    parts = [
        ["Baseline", 30_000],
        ["aten::mm", -12_635.9],
        ["aten::_to_copy", 20_000.1],
        ["Variant", 37_364.2],
    ]
    blocks = [*waterfall(parts, "us"), Chart("Cells", [{"x": [1, 2], "y": names}])]
    write_html(Document("Phone", [Section("", blocks)]), tmp_path / "a.html")
    page = visit(tmp_path / "a.html", phone=True)
    chart, figures = page.locator(".chart").first, page.locator(".annotation-text")
    assert figures.all_text_contents() == ["+12,635.9", "-20,000.1", "-7,364.2"]
    bars, whole = chart.locator(".nsewdrag").bounding_box(), chart.bounding_box()
    for box in (figure.bounding_box() for figure in figures.all()):
        assert bars["x"] + bars["width"] <= box["x"] <= whole["x"] + whole["width"] + 1 - box["width"]
    first, second = page.locator(".chart").last.locator(".ytick").all_text_contents()
    assert "=8," in first and "=16," in second


def test_a_table_finds_a_number_as_shown_and_all_of_one_operators_rows(visit, tmp_path):
    rows = [[name, 100.0 + at] for at in range(14) for name in ("ReluGrad", "Relu")] + [["Add", 1869.0833]]
    table = Table("Ops", [Column("Operator", operator=True), Column("Total", ",.1f")], rows)
    texts = Table("Texts", [Column("Text")], [[Marked("the 🐈 sat", "sat")], ["Set `a.b`."]])
    write_html(Document("Rows", [Section("All", [table, texts, Text("Run `a b` <i>")])]), tmp_path / "a.html")
    page = visit(tmp_path / "a.html")
    assert page.locator("code, mark").all_text_contents() == ["sat", "a.b", "a b"]
    names = page.locator("main button.name")
    page.get_by_role("button", name="Relu", exact=True).first.click()
    page.get_by_role("button", name="Show all 14 rows").click()
    assert names.all_text_contents() == ["Relu"] * 14
    with page.expect_download() as saved:
        page.get_by_role("button", name="Save as CSV").first.click()
    assert saved.value.path().read_text(encoding="utf-8-sig").count("Relu") == 14
    page.get_by_role("button", name="Show every row").click()
    page.get_by_label("Search").fill("1,869.1")
    page.get_by_text("1 to 1 of 1 row").wait_for()
    assert names.all_text_contents() == ["Add"]


def test_each_ranks_sections_share_one_menu(visit, tmp_path):
    ranks = [
        Section(f"{part}: rank {rank}", [Text(part)], f"rank {rank}") for rank in (0, 1) for part in "AB"
    ]
    write_html(Document("Ranks", [Section("Summary", []), *ranks]), tmp_path / "a.html")
    page = visit(tmp_path / "a.html")
    assert page.locator("nav a, nav select").count() == 3
    page.get_by_label("rank 1").select_option(label="B: rank 1")
    assert page.inner_text(":target h2") == "B: rank 1"


def test_any_of_100_000_rows_is_found_sorted_and_saved_as_text(visit, tmp_path):
    rows = [[f"op{at}", at - 0.5] for at in range(100_000)] + [["=cmd|<b>a&b</b>", 1e6], ["lost", None]]
    table = Table("Ops", [Column("Name"), Column("Saving", "+,.1f", bar=True)], rows)
    write_html(Document("Many", [Section("", [table])]), tmp_path / "many.html")
    page = visit(tmp_path / "many.html")
    assert page.locator("td.bar.loss").all_text_contents() == ["-0.5"]
    page.get_by_text("Saving").click()
    page.get_by_text("+1,000,000.0").wait_for()
    assert page.locator("td").all_text_contents()[:4] == [
        "=cmd|<b>a&b</b>",
        "+1,000,000.0",
        "op99999",
        "+99,998.5",
    ]
    page.get_by_label("Search").fill("<b>a&b")
    page.get_by_text("1 to 1 of 1 row").wait_for()
    with page.expect_download() as saved:
        page.get_by_role("button", name="Save as CSV").press("Enter")
    with saved.value.path().open(encoding="utf-8-sig") as file:
        assert list(csv.reader(file)) == [["Name", "Saving"], ["'=cmd|<b>a&b</b>", "1000000"]]


def test_an_operator_leads_to_its_shapes_and_its_calls_whose_tooltips_give_the_duration(pages, visit):
    page = visit(pages["analyze"])
    operator = page.locator(".table[data-title='Operators by type'] button.name").first
    name = operator.text_content()
    operator.press("Enter")
    panel = page.get_by_role("dialog")
    assert {"Input shapes", "Launched by"} <= set(panel.locator("th").all_text_contents())
    panel.get_by_role("button", name="of its calls on the timeline").press("Enter")
    chart = page.get_by_role("img", name="Timeline")
    lane, at, duration_us, start_us, marked = chart.evaluate(
        """(chart) => {
            const lane = chart.data.findIndex((one) => one.selectedpoints.length), data = chart.data[lane];
            const at = data.x.indexOf(Math.max(...data.x));
            Plotly.relayout(chart, { "xaxis.range": [data.base[at], data.base[at] + data.x[at]] });
            const marked = data.selectedpoints.map((one) => data.hovertext[one]);
            return [lane, at, data.x[at], data.base[at], marked];
        }"""
    )
    assert set(marked) == {name}
    point_at(page, chart, lane, at)
    lines = chart.locator(".hovertext .line").all_text_contents()
    assert [float(line.split()[1].replace(",", "")) for line in lines[1:3]] == pytest.approx(
        [duration_us, start_us], abs=0.1
    )
    assert [line.partition(":")[0] for line in lines[1:]] == ["Duration", "Start", "Shapes"]
    assert chart.evaluate("(chart) => chart.data.at(-1).x.length") >= len(marked)
    page.get_by_role("button", name="Clear the marks").click()
    assert chart.evaluate("(chart) => chart.data.every((one) => one.type === 'bar' && !one.selectedpoints)")


def test_another_page_can_name_the_operator_to_open(pages, visit):
    assert "aten::mul" in visit(pages["compare"], fragment="#operator=aten%3A%3Amul").inner_text("dialog h2")


@pytest.mark.parametrize(
    ("kind", "chart", "address"),
    [
        ("trend", "Latency", "**/runs/*-sana-video-*/report.html"),
        ("suite", "Gain with", "**/*-sleep-quick-*/report.html"),
        ("tune", "Speed against error", "**/report.html#trial-*"),
        ("bisect", "Probes along", "**/report.html#*"),
    ],
)
def test_a_point_leads_to_the_run_behind_it(pages, visit, kind, chart, address):
    page = visit(pages[kind])
    page.mouse.click(*point_at(page, page.get_by_role("img", name=chart).first, 0, 0))
    page.wait_for_url(address)
    assert page.locator(":target" if "#" in address else "h1").count() == 1
