"""The page in Chromium, which `.ci/run` installs."""

import shutil

import pytest
import sample_reports
from playwright.sync_api import expect, sync_playwright
from sample_logs import sample_tuning, training_rows, write_log

from curv._page import write_page

CHROMIUM = next(filter(None, map(shutil.which, ("google-chrome", "chromium", "chromium-browser"))), None)
QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync"]
PATIENCE = 120_000  # milliseconds, for a busy machine
MARKUP = "</script><img src=x onerror=alert(1)><b>&amp;{{7*7}}%{y}$x$"


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium or Chrome on the PATH")
def test_the_page_works_offline_shows_values_on_hover_and_keeps_names_as_text(tmp_path):
    layers = [*(f"block.{index}" for index in range(999)), MARKUP]
    runs = write_log(tmp_path / "<i>a", training_rows(11, layers)), write_log(tmp_path / "b", [(5, {"train/loss": 7})])
    sample_reports.report([f"{MARKUP}.weight"]).save(tmp_path / "report.npz")
    sample_tuning().save(tmp_path / "tuning.json")
    address = write_page([*runs, tmp_path / "report.npz", tmp_path / "tuning.json"], tmp_path / "page.html").as_uri()
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)
        page = browser.new_page(viewport={"width": 1280, "height": 900}, offline=True)
        page.set_default_timeout(PATIENCE)
        requests, complaints = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(address)
        page.wait_for_selector("body[data-drawn]")

        def hovered(chart):
            chart.locator(".nsewdrag").first.hover(force=True)  # the middle of the first panel
            return chart.locator(".hoverlayer")

        values = hovered(page.locator("#training"))
        for line in ("<i>a: loss : 995", "<i>a: rate : 0.125", "b: loss : 7"):
            expect(values).to_contain_text(line)

        table = page.locator("#layers [data-widget]").first
        names = table.locator("tbody .name")
        assert names.all_text_contents() == layers[::-1]
        table.get_by_role("button", name="update / weights").click()
        expect(table.locator("tbody tr").first).to_have_text("block.0<0.1%0.5")
        table.get_by_role("searchbox").fill("onerror")
        expect(names).to_have_text([MARKUP])
        table.locator(".scatterlayer .point").first.hover(force=True)
        expect(table.locator(".hoverlayer")).to_contain_text(f"{MARKUP} : 0.0005")

        page.locator("#spectra select").select_option(label=f"{MARKUP}.weight (kron-sampled)")
        page.locator("#spectra .scatterlayer .point").nth(1).hover(force=True)
        expect(page.locator("#spectra .hoverlayer")).to_contain_text("H, curvature : 0.25")

        assert page.locator("#tuning .js-plotly-plot").count() == 3
        assert page.locator("img, i").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 1280
        assert (requests, complaints) == ([address], [])
