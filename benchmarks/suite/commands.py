"""Each command as a whole process, compared with a minimal script on the same input."""

import os
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from semx.factors import write_uai
from suite.harness import Case, Config, Reference
from suite.inference import make_narrow_grid
from suite.vision import (
    render_dataset,
    render_test_scene,
    train_small_detector,
    write_jpeg,
    write_voc_dataset,
)

_SIFT_SCRIPT = """import cv2, glob, sys
cv2.setNumThreads(1)
for path in glob.glob(sys.argv[1]):
    cv2.SIFT.create().detectAndCompute(cv2.imread(path), None)"""
_PYAGRUM_SCRIPT = """import pyagrum
pyagrum.setNumberOfThreads(1)
network = pyagrum.loadMRF("grid.uai")
engine = pyagrum.ShaferShenoyMRFInference(network)
print([engine.posterior(node).tolist() for node in network.nodes()])"""
# Imports use cached bytecode, as they do after `pip install`.
_ENVIRONMENT = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "OMP_NUM_THREADS": "1"}


def generate_command_cases(config: Config) -> Iterator[Case]:
    directory = config.directory

    def run_python(*arguments: str) -> None:
        command = [sys.executable, *arguments]
        subprocess.run(command, cwd=directory, env=_ENVIRONMENT, capture_output=True, check=True)

    def make_reference(name: str, script: str, *arguments: str) -> Reference:
        return Reference.from_function(name, partial(run_python, "-c", script, *arguments))

    def make_case(command_line: str, reference: Reference) -> Case:
        arguments = command_line.split()
        run_command = partial(run_python, "-m", "semx", *arguments)
        return Case(f"`semx {arguments[0]}`", run_command, reference)

    write_uai(make_narrow_grid(3, 11 * config.scale).to_model(), directory / "grid.uai")
    write_voc_dataset(render_dataset(config.scale), directory / "images")
    write_jpeg(render_test_scene(config.scale), directory / "scene.jpg")
    train_small_detector("sift", "semi-explicit").save(directory / "small.semx")

    yield make_case("--help", make_reference("Importing numpy", "import numpy"))
    pyagrum_reference = make_reference("pyAgrum script", _PYAGRUM_SCRIPT)
    yield make_case("infer grid.uai", pyagrum_reference)
    yield make_case("compare grid.uai --methods bp,trbp,exact --jobs 1", pyagrum_reference)
    dataset_reference = make_reference("SIFT script", _SIFT_SCRIPT, "images/*.jpg")
    scene_reference = make_reference("SIFT script", _SIFT_SCRIPT, "scene.jpg")
    yield make_case("train images -o new.semx --preset sift --jobs 1", dataset_reference)
    yield make_case("detect small.semx scene.jpg", scene_reference)
    yield make_case("classify small.semx images --jobs 1", dataset_reference)
    yield make_case("evaluate small.semx images --jobs 1", dataset_reference)
    yield make_case("explain small.semx scene.jpg", scene_reference)
    yield make_case("segment small.semx scene.jpg --out masks", scene_reference)
    index_case = make_case("index images -o images.index --jobs 1", dataset_reference)
    yield index_case
    search_case = make_case("search images.index images/1.jpg", dataset_reference)
    yield search_case._replace(setup=index_case.function)
    if config.scale == 1:
        yield make_case("demo --jobs 1", dataset_reference)
