"""The page in Chromium: what its charts draw, and what its controls do."""

import math

import numpy as np
import pytest
import sample_reports
from playwright.sync_api import expect
from sample_logs import sample_tuning, training_rows, write_log

from curv._checks import Finding, NotChecked
from curv._checks.verdict import Verdict
from curv._logs.history import Series
from curv._logs.log_entry import Entry, tagged_blocks
from curv._logs.tags import GROUP_RATE

MARKUP = "</script><img src=x onerror=alert(1)><b>&amp;{{7*7}}%{y}$x$"
PLOT = ".js-plotly-plot"


def traces(chart, *kinds):
    """What the first chart under this element draws, of these kinds."""
    return [trace for trace in chart.locator(PLOT).first.evaluate("plot => plot.data") if trace.get("meta") in kinds]


def stretches(trace):
    """The steps of each unbroken part of a line."""
    return [list(map(int, part.split())) for part in " ".join(map(str, trace["x"])).split("None") if part.strip()]


def points(trace):
    return {x: y for x, y in zip(trace["x"], trace["y"], strict=True) if x is not None}


def axis_range(chart, axis):
    found = chart.locator(PLOT).first.evaluate(f"plot => plot.layout.{axis}axis")
    return [10**end for end in found["range"]] if found.get("type") == "log" else found["range"]


def hovered(chart):
    chart.locator(".nsewdrag").first.hover(force=True)  # its middle
    return chart.locator(".hoverlayer").first


def blown_up_rows():
    """The rate of `b.fc` jumps at step 700, between the records of steps 695 and 701."""
    recorded = [*range(12), 100, 300, 604, 695, *range(701, 705)]
    for step in range(705):
        row = {"train/loss": 1 if step <= 700 else 1e9, "train/learning_rate": 0.001}
        if step in recorded:
            late = step > 700
            row |= {"train/grad_norm": 1e6 if late else 1, "hessian/max_learning_rate": 100 if late else 0.01}
            row |= {"hessian/sharpness": 0.02 if late else 200}
            for layer in ("a.fc", "b.fc", "c.fc"):
                row[f"{layer}/weight_scale"] = 500 if late and layer == "b.fc" else 1
                row |= {} if step == 701 else {f"{layer}/update_ratio": 0.002}
        yield step, row


@pytest.fixture
def blown_up(opened, tmp_path, monkeypatch):
    finding = Finding("It <blew> up", "`b.fc` moved most.", "Lower its rate.", 700, "b.fc", source="<i>t.py:41")
    checks = {"blow-up": lambda _: finding, "future-leak": lambda _: NotChecked("needs `curv check`")}
    monkeypatch.setattr("curv._checks.registry.CHECKS", checks)
    return opened(write_log(tmp_path / "run", blown_up_rows()))


def test_a_blow_up_is_shown_as_it_was_measured(blown_up):
    page = blown_up
    expect(page.locator(".finding")).to_have_text(
        "1It <blew> up b.fc moved most. Try next: Lower its rate. Check blow-up Layer b.fc Line <i>t.py:41 "
        "Zoom to step 700"
    )
    expect(page.locator(".scope")).to_contain_text("Not checked: future-leak (needs curv check).")
    expect(page.locator(".scope")).to_be_in_viewport()

    line, dots = traces(page.locator("#chart-gradient"), "solid", "dots")
    assert stretches(line) == [list(range(12)), [100], [300], [604], [695], [701, 702, 703, 704]]
    assert points(dots) == points(line)
    expect(page.locator("#chart-loss .shape-label-text")).to_have_text("finding 1")
    assert axis_range(page.locator("#chart-loss"), "y")[1] < 100
    expect(page.locator("#chart-loss")).to_contain_text("cut off: reaches 1.0e+9")
    assert traces(page.locator("#chart-gradient"), "cut")[0]["x"] == [701]

    low, high = axis_range(page.locator("#chart-rate"), "y")
    assert -0.0002 < low <= 0 and 0.001 < high < 0.002

    (ceiling,) = traces(page.locator("#chart-ceiling"), "dash")
    assert set(points(ceiling).values()) == {0.01}
    expect(page.locator("#chart-ceiling")).to_contain_text("not room to raise the rate")
    expect(page.locator("#latest tbody")).to_have_text("705 1 → 1 0.001 200")

    layers = page.locator("#layers")
    expect(layers.locator("output")).to_have_text("step 701, the first one recorded after the finding at step 700")
    expect(layers.locator("thead th")).to_have_text(["name", "update / weightsnot recorded", "weight scale"])
    expect(layers.locator("tbody tr")).to_have_text(["b.fc1–500", "a.fc–1", "c.fc–1"])
    expect(layers.locator("h3")).to_contain_text("weight scale")
    layers.get_by_role("slider").press("ArrowLeft")
    expect(layers.locator("output")).to_have_text("step 695")
    expect(layers.locator("tbody tr").first).to_have_text("b.fc10.0021")
    for figure in page.locator("figure").all():
        assert figure.locator("h3").inner_text() and figure.locator("figcaption p").first.inner_text()


def test_the_zoom_is_shared_and_the_filter_takes_a_parameter(blown_up):
    page, layers = blown_up, blown_up.locator("#layers")
    whole = axis_range(layers, "x")
    area = page.locator("#chart-loss .nsewdrag")
    area.scroll_into_view_if_needed()
    box = area.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 4, box["y"] + 50)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 50, steps=2)
    page.mouse.up()
    expect(page.locator("#reset-zoom")).to_be_enabled()
    layers.get_by_role("button", name="update / weights").click()
    ranges = page.locator(PLOT).evaluate_all("plots => plots.map((plot) => plot.layout.xaxis.range)")
    assert len(ranges) == 6 and all(each == pytest.approx([172, 352], abs=3) for each in ranges)
    area.dblclick(force=True)
    expect(page.locator("#reset-zoom")).to_be_disabled()
    assert axis_range(layers, "x") == whole
    page.get_by_role("link", name="Zoom to step 700").click()
    assert axis_range(layers, "x") == [675, 705]

    texts = {" b.fc.weight ": ["b.fc"], "C. fc": ["c.fc"], "fc.bias": ["a.fc", "b.fc", "c.fc"]}
    for text, names in (texts | {"module.a.fc.weight": ["a.fc"]}).items():
        layers.get_by_role("searchbox").fill(text)
        expect(layers.locator("tbody .name")).to_have_text(names)
    layers.get_by_role("searchbox").fill("head")
    expect(layers.get_by_role("status").last).to_have_text("No layer matches “head”.")


def test_an_unresolved_noise_scale_is_a_bound_or_nothing(opened, tmp_path):
    estimates = {10: (50, 40, 70), 20: (240, 0, math.inf), 30: (6, None, None), 40: (900, 44, math.inf)}
    tags = [f"{prefix}/noise_scale{end}" for prefix in ("total", "fc=weight") for end in ("", "_low", "_high")]
    rows = [(step, dict(zip(tags, 2 * ends, strict=True))) for step, ends in estimates.items()]
    page = opened(write_log(tmp_path / "run", rows))
    chart = page.locator("#chart-noise")
    drawn = {trace["meta"]: trace for trace in traces(chart, "solid", "bound", "rough", "interval")}
    assert [points(drawn[kind]) for kind in ("solid", "bound", "rough")] == [{10: 50}, {40: 44}, {30: 6}]
    assert drawn["interval"]["y"] == [40, 70, None] and drawn["bound"]["mode"] == "markers"
    expect(chart.locator(".legend")).to_contain_text("at least (not resolved)")
    expect(page.locator("#latest")).to_contain_text("not resolved (at least 44)")
    expect(page.locator("#layers tbody")).to_have_text("fc.weightat least 44")
    assert points(traces(page.locator("#layers"), "solid")[0]) == {10: 50, 30: 6}


def report_rows(tops):
    """A report every 640 examples, in which each spectrum and statistic of the block `b.weight` has the next top."""
    for number, top in enumerate(tops):
        report, entry = sample_reports.report(["a.weight", "b.weight"]), Entry(0, 0.0)
        for prefix, block in (tagged_blocks(report) | {"b=weight": sample_reports.block(top)}).items():
            entry.add_block(prefix, block)
        yield 640 * number, entry.scalars | entry.details | {"val_loss": 2 - number / 4, "curv/step_unit": "examples"}


def test_the_browser_shows_any_block_round_and_statistic_on_fixed_axes(opened, tmp_path):
    page = opened(write_log(tmp_path / "run", report_rows([3.0, 30.0, 300.0])))
    expect(page.locator("#findings")).to_contain_text("at 1,280 examples, b.weight is the sharpest")
    expect(page.locator("#chart-loss .xtitle")).to_have_text("examples")
    expect(page.locator("#chart-loss .legend")).to_have_text("held-out loss")
    assert "ceiling" not in page.locator("#training").inner_text()
    expect(page.locator("#spectra .spectra")).to_be_in_viewport()

    page.get_by_label("Block", exact=True).select_option("b.weight")
    hess, sigma, lyap, course, across = page.locator("#spectra figure").all()
    assert traces(hess, "now")[0]["y"] == pytest.approx([300 / rank**2 for rank in range(1, 6)], rel=1e-3)
    assert traces(sigma, "now")[0]["y"] == [100]
    expect(lyap).to_contain_text("no nonzero eigenvalue")
    ranges = [axis_range(chart, axis) for chart in (hess, sigma, across) for axis in "xy"]
    page.get_by_label("Round", exact=True).press("Home")
    expect(page.locator("#spectra output")).to_have_text("1 of 3, at 0 examples")
    assert traces(hess, "now")[0]["y"][0] == 3
    assert [axis_range(chart, axis) for chart in (hess, sigma, across) for axis in "xy"] == ranges
    assert ranges[1][0] < 3 / 25 and ranges[1][1] > 300

    page.get_by_label("Statistic", exact=True).select_option("sigma_l2")
    expect(page.locator("#spectra .meaning")).to_have_text("top eigenvalue of Σ")
    assert points(traces(course, "solid")[0]) == {0: 1, 640: 10, 1280: 100}
    assert stretches(traces(course, "solid")[0]) == [[0, 640, 1280]]
    assert traces(across, None)[0]["y"] == pytest.approx([100 / 3, 1 / 3, 1], rel=1e-3)
    page.get_by_label("Statistic", exact=True).select_option("rho")
    expect(page.locator(".readouts")).to_contain_text("rho = NaN (Σ lies outside <H>) at 0 examples")


def test_a_dozen_runs_keep_their_colours_and_can_be_hidden(opened, tmp_path):
    for number in range(13):
        rows = [(step, row | {"accuracy": number} | {"val_loss": 5}) for step, row in training_rows(11)]
        write_log(tmp_path / "runs" / f"run-{number:02}", rows[3 * (number == 0) :])
    page = opened(tmp_path / "runs")
    loss = page.locator("#chart-loss")
    colours = [trace["line"]["color"] for trace in traces(loss, "solid")]
    assert len(set(colours)) == 13
    for chart in ("#chart-rate", "#chart-noise", "#other"):
        assert [trace["line"]["color"] for trace in traces(page.locator(chart), "solid")] == colours
    swatches = page.locator("#runs .swatch").evaluate_all("all => all.map((each) => each.getAttribute('style'))")
    assert swatches == [f"background: {colour}" for colour in colours]
    layers = {trace["line"]["color"] for trace in traces(page.locator("#layers"), "solid")}
    assert len(layers) == 3 and not layers & set(colours)
    expect(loss.locator(".legend .legendtext")).to_have_text(["loss", "held-out loss"])

    # The rates are equal, so each run is drawn over the others in a part of the dash pattern that no other has.
    stripes = [trace["line"] for trace in traces(page.locator("#chart-rate"), "stripe")]
    dashes = [[float(length.removesuffix("px")) for length in stripe["dash"].split(",")] for stripe in stripes]
    assert [stripe["color"] for stripe in stripes] == colours and {sum(dash) for dash in dashes} == {13 * 9}
    assert [dash[1:3] for dash in dashes] == [[9 * slot, 9] for slot in range(13)]

    page.get_by_role("checkbox", name="run-03").hover()
    assert [trace.get("opacity") or 1 for trace in traces(page.locator("#other"), "solid")] == [
        1 if number == 3 else 0.1 for number in range(13)
    ]
    page.get_by_role("checkbox", name="run-00").uncheck()
    assert [trace["line"]["color"] for trace in traces(page.locator("#other"), "solid")] == colours[1:]
    expect(page.get_by_label("Run", exact=True)).to_have_value("run-01")
    assert "run-00" not in hovered(loss).text_content()


def test_a_million_steps_keep_their_spikes_in_a_small_page(opened, tmp_path):
    folder = write_log(tmp_path / "run", training_rows(1))
    verdict = Verdict.of(folder, "", [])
    losses = np.random.default_rng(0).uniform(1, 2, 10**6)
    losses[[123_456, 900_001]] = 50, 0.1
    verdict.runs[0].history._series["train/loss"] = Series(np.arange(10**6), losses)
    page = opened(folder, verdict=verdict)
    chart = page.locator("#chart-loss")
    loss, median = traces(chart, "faint", "median")
    assert (points(loss)[123_456], points(loss)[900_001]) == (50, 0.1) and len(loss["x"]) < 2100
    assert len(stretches(loss)) == 1 and points(median)[999_999] == pytest.approx(1.5, abs=0.02)
    low, high = axis_range(chart, "y")
    assert low < 0.1 and high > 50


def test_names_stay_text_and_values_show_on_hover(opened, tmp_path):
    layers = [*(f"block.{index}" for index in range(999)), MARKUP]
    runs = write_log(tmp_path / "<i>a", training_rows(11, layers)), write_log(tmp_path / "b", [(5, {"train/loss": 7})])
    sample_reports.report([f"{MARKUP}.weight"]).save(tmp_path / "report.npz")
    sample_tuning().save(tmp_path / "tuning.json")
    page = opened(*runs, tmp_path / "report.npz", tmp_path / "tuning.json")

    values = hovered(page.locator("#chart-loss"))
    for line in ("<i>a: loss : 995", "b: loss : 7"):
        expect(values).to_contain_text(line)

    table = page.locator("#layers")
    names = table.locator("tbody .name")
    assert names.all_text_contents() == layers[::-1]
    table.get_by_role("button", name="update / weights").click()
    expect(table.locator("tbody tr").first).to_have_text("block.0<0.1%0.5")
    table.get_by_role("searchbox").fill("onerror")
    expect(names).to_have_text([MARKUP])
    table.locator(".scatterlayer .point").first.hover(force=True)
    expect(table.locator(".hoverlayer")).to_contain_text(f"{MARKUP} : 0.0005")

    page.get_by_label("Block", exact=True).select_option(label=f"{MARKUP}.weight")
    page.locator("#spectra .scatterlayer .point").nth(1).hover(force=True)
    expect(page.locator("#spectra .hoverlayer").first).to_contain_text("eigenvalue : 0.25")
    expect(page.locator("#spectra .statistic .xtick").last).to_have_text(f"{MARKUP}.weight")

    assert page.locator(f"#tuning {PLOT}").count() == page.locator("#tuning figure h3").count() > 0
    assert page.locator("img, i").count() == 0


def test_a_low_groups_rate_and_a_single_branch_get_axes_of_their_size(opened, tmp_path):
    rates = {"train/learning_rate": 0.3, GROUP_RATE.format(0): 0.3, GROUP_RATE.format(1): 0.005}
    sample_tuning().save(tmp_path / "tuning.json")
    page = opened(write_log(tmp_path / "run", [(0, rates), (1, rates)]), tmp_path / "tuning.json")
    low, high = axis_range(page.locator("#chart-rate"), "y")
    assert 0.002 < low < 0.005 and 0.3 < high < 0.6
    assert axis_range(page.locator("#tuning"), "y") == [0.5, 1.5]
    expect(page.locator("#tuning figure").last.locator(".xtick")).to_have_text(["16", "64"])


def test_degenerate_values_are_drawn_without_errors(opened, tmp_path):
    tags = ["train/loss", "train/learning_rate", "a/update_ratio", "other"]
    tags += [f"total/noise_scale{end}" for end in ("", "_low", "_high")]
    for number, value in enumerate([None, 0, -1.5, math.inf, 1e308, 1e-119]):
        write_log(tmp_path / "runs" / str(number), [(step, dict.fromkeys(tags, value)) for step in range(2)])
    page = opened(tmp_path / "runs")
    page.locator("#runs label").last.dblclick()
    low, high = axis_range(page.locator("#chart-rate"), "y")
    assert low < 1e-119 < high < 1e-118
    page.locator("#runs label").first.dblclick()
    assert [points(trace) for trace in traces(page.locator("#chart-rate"), "solid")] == [{}]
