"""The pages, in a real Chromium."""

import os
import shutil

import pytest
import step_faults
import torch
from helpers import numbers
from playwright.sync_api import expect, sync_playwright

import closure_probe as cp

HOSTILE = "</script><img src=x onerror=alert(1)><!--\x1b"


@pytest.fixture(scope="module")
def browser():
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    if not chromium:
        pytest.skip("needs chromium on the PATH, or its path in CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def visit(browser, tmp_path):
    """Open a page. Any error, dialog or further request fails the test."""
    page, trouble = browser.new_page(), []
    page.set_default_timeout(10_000)
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("dialog", lambda dialog: trouble.append(dialog))
    page.on("request", lambda r: r.url.endswith("page.html") or trouble.append(r.url))

    def visit(html):
        (tmp_path / "page.html").write_text(html, encoding="ascii")
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield visit
    page.close()
    assert trouble == []


class Learner:
    def __init__(self):
        self.network = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Linear(512, 512))
        dataset = torch.utils.data.TensorDataset(torch.zeros(1000, 256))
        self.train_loader = torch.utils.data.DataLoader(dataset)
        self.val_loader = torch.utils.data.DataLoader(dataset)
        self.history = {HOSTILE: torch.zeros(2**18)[:5]}

    def train(self, config):
        return self.network, self.train_loader, self.val_loader


@pytest.fixture(scope="module")
def report():
    return cp.measure(Learner().train)


def selected(page):
    return expect(page.locator("#details h3"))


def test_click_to_zoom_and_back(visit, report):
    page = visit(report.to_html())
    page.locator("#chart div", has_text=".network").click()
    selected(page).to_have_text("self.network")
    expect(page.locator("#chart div").first).to_contain_text("self.network")
    expect(page.locator("#chart")).not_to_contain_text("loader")
    page.locator("#trail button").first.click()
    expect(page.locator("#chart")).to_contain_text("train_loader")


def test_search_and_keyboard(visit, report):
    page = visit(report.to_html())
    page.keyboard.press("/")
    page.keyboard.type("WEIGHT")
    expect(page.get_by_role("treeitem")).to_have_count(2)
    for key in ("Enter", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#chart div")).to_have_text(["self.network[1].weight 1.0 MiB"])
    for key in ("Escape", "ArrowLeft"):
        page.keyboard.press(key)
    selected(page).to_have_text("self.network[1]")
    expect(page.locator("#chart div").first).to_contain_text("self.network[1] ")


def test_the_paths_of_a_shared_object_link_both_ways(visit, report):
    page = visit(report.to_html())
    page.locator("table").get_by_text("self.train_loader.dataset").click()
    page.locator("#details").get_by_text("self.val_loader.dataset").click()
    selected(page).to_have_text("self.val_loader")
    page.locator("#details").get_by_text("self.train_loader.dataset").click()
    selected(page).to_have_text("self.train_loader.dataset")


def test_hostile_names_stay_text_and_a_fix_can_be_copied(visit, report):
    page = visit(report.to_html())
    expect(page.locator("img")).to_have_count(0)
    finding = page.locator(".findings li", has_text="oversized-view")
    finding.get_by_text("Copy").click()
    expect(finding).to_contain_text("Copied")
    page.locator("#search").focus()
    page.keyboard.press("ControlOrMeta+V")
    expect(page.locator("#search")).to_have_value(
        f"Store self.history[{HOSTILE!r}].clone() in its place."
    )


def test_light_and_dark(visit, report):
    page, grounds = visit(report.to_html()), set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        grounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(grounds) == 2


def test_the_diff_view(visit, report):
    learner = Learner()
    learner.cache = numbers(4)
    del learner.history
    page = visit(cp.measure(learner.train).diff(report).to_html())
    expect(page.locator("h1")).to_contain_text("grew by 3.0 MiB")
    expect(page.locator("del")).to_have_text("self.history")
    page.locator("table").get_by_text("self.cache").click()
    expect(page.locator("#details")).to_contain_text("+4.0 MiB")


def test_a_hundred_thousand_objects_make_few_elements(visit):
    def node(path, children=()):
        size = 4 + sum(child.bytes for child in children)
        return cp.Node(path, "list", "container", size, 4, size, children=tuple(children))

    rows = [node(f"obj[{a}]", [node(f"obj[{a}][{b}]") for b in range(400)]) for a in range(250)]
    large = cp.Report("list", node("obj", rows))
    assert len(list(large.root.walk())) > 100_000
    page = visit(large.to_html())
    page.fill("#search", "obj[")
    expect(page.locator("#count")).to_contain_text("100,")
    assert page.locator("*").count() < 2000


def test_two_reports_in_one_notebook(visit, report):
    page = visit(report._repr_html_() + cp.measure({"other": numbers(1)})._repr_html_())
    first, second = (page.frame_locator("iframe").nth(n) for n in (0, 1))
    first.locator("#chart div", has_text=".network").click()
    selected(first).to_have_text("self.network")
    selected(second).to_have_text("obj")


def test_a_memory_trace_marks_its_peak(visit):
    step = cp.trace_memory(step_faults.mask_indexing(2))
    step()
    page = visit(step.trace.to_html())
    expect(page.locator("svg text.peak")).to_have_text(
        f"peak: {step.trace.peak_bytes / 2**20:.1f} MiB"
    )
    expect(page.locator("table").nth(1)).to_contain_text("x[x > 1] *= 0.1")
    expect(page.locator("svg path.temporaries")).to_have_css("fill", "rgb(217, 100, 74)")
    expect(page.locator(".findings")).to_contain_text("mask-indexing")
