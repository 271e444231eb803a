"""The API page is current, links resolve, and the pages' examples run."""

import importlib
import re
import runpy
import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from fake_detection import write_gray_video
from layouts import convert_to_writer_data, write_coco
from small_models import render_close_ups

from semx.factors import ising_grid, write_uai

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), ROOT / "tutorials/README.md"]


@pytest.fixture(scope="module")
def api_script():
    return runpy.run_path(ROOT / "docs/make_api.py")


def list_anchors(page_path):
    headings = re.findall(r"^#+ (.*)", page_path.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_api_page_matches_docstrings(api_script):
    is_current = api_script["PAGE_PATH"].read_text("utf-8") == api_script["render_page"]()
    assert is_current, "run: python docs/make_api.py"


def test_render_docstring_parameters_become_list(api_script):
    text = "Add ``x``.\n\nParameters\n----------\nx, y : {1, 2} or str\n    The\n    terms.\n**rest"
    assert list(api_script["render_docstring"](text)) == [
        "Add `x`.",
        "*Parameters*",
        "- `x, y`: \\{1, 2} or str. The terms.\n- `**rest`",
    ]


def test_pages_relative_links_resolve():
    links = [
        (page_path, target, anchor)
        for page_path in PAGES
        for target, anchor in re.findall(
            r"\]\(([\w./-]*)#?([\w-]*)\)", page_path.read_text("utf-8")
        )
    ]
    broken_links = []
    for page_path, target, anchor in links:
        target_path = page_path.parent / target if target else page_path
        if not target_path.exists() or (anchor and anchor not in list_anchors(target_path)):
            broken_links.append(f"{page_path.name}: {target}#{anchor}")
    assert links
    assert broken_links == []


@pytest.mark.parametrize(
    "page",
    [
        "inference/comparison.md",
        "inference/assignments.md",
        "inference/composition.md",
        "inference/dataframes.md",
        "inference/dynamic-networks.md",
        "inference/learning.md",
        "inference/regions.md",
        "inference/map.md",
        "inference/graph-cut.md",
        "inference/partition-function.md",
        "inference/structured-factors.md",
        "vision/evaluation.md",
        "vision/labeling.md",
        "vision/visualization.md",
    ],
)
def test_page_python_examples_run(page, tmp_path, monkeypatch, model_path):
    """They share one namespace, in a directory that contains the files which they name."""
    text = (ROOT / "docs" / page).read_text("utf-8")
    examples = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert examples
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    scenes = render_close_ups()
    (tmp_path / "photos").mkdir()
    write_coco(tmp_path / "photos", convert_to_writer_data(scenes))
    plt.imsave("street.jpg", scenes[0].image)
    write_gray_video("street.avi", 2)
    shutil.copy(model_path, "model.semx")
    write_uai(ising_grid(4, 4), "grid.uai")
    namespace = {}
    for index, example in enumerate(examples, 1):
        exec(compile(example, f"{page}, example {index}", "exec"), namespace)
    plt.close("all")


@pytest.mark.parametrize("package", ["semx", "semx.factors", "semx.inference", "semx.plots"])
def test_manual_mentions_every_public_name(package):
    page_paths = [path for path in ROOT.glob("docs/**/*.md") if path.name != "api.md"]
    words = set(re.findall(r"\w+", " ".join(path.read_text("utf-8") for path in page_paths)))
    assert set(importlib.import_module(package).__all__) - words == set()
