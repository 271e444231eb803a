"""``semx demo``."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from semx.cli import options
from semx.cli.console import print_message
from semx.cli.evaluate import print_evaluation

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from semx.data.dataset import Dataset
    from semx.detector import Detector
    from semx.evaluation import Evaluation

# Few scenes keep the training time short.
_TRAINING_SCENE_COUNT = 20
# Each scene has two or three objects, so every class is evaluated on several.
_TEST_SCENE_COUNT = 12
_FIGURE_NAMES = ("parts.png", "steps.png", "boxes.png")


def demo(
    out: options.OutputDirectory = Path("semx-demo"),
    preset: options.PresetName = "sift",
    overwrite: options.Overwrite = False,
    jobs: options.Jobs = None,
) -> None:
    """Train on rendered scenes, detect in new ones, and draw the steps."""
    import semx
    from semx.cli.figures import save_figure
    from semx.model_file import MODEL_FILE
    from semx.storage.overwrite import OverwriteGuard

    detector = semx.Detector(preset, n_jobs=jobs or -1, progress=True)
    training_set = semx.render_scenes(_TRAINING_SCENE_COUNT, seed=0)
    test_set = semx.render_scenes(_TEST_SCENE_COUNT, seed=1, objects=(2, 3))
    # The scenes are ground truth and get no stamp. Every run renders the same ones.
    scene_files = _encode_scenes(training_set, out / "training-scenes")
    scene_files |= _encode_scenes(test_set, out / "new-scenes")
    guard, model_path = OverwriteGuard(overwrite=overwrite), out / "demo.semx"
    for path, content in scene_files.items():
        guard.check_content(path, content)
    for name in _FIGURE_NAMES:
        guard.check_output(out / name)
    out.mkdir(parents=True, exist_ok=True)
    guard.check_archive(model_path, MODEL_FILE.file_type)

    object_count = sum(training_set.box_counts.values())
    print_message(f"Training on {len(training_set)} scenes with {object_count} objects.")
    detector.fit(training_set)
    evaluation = semx.evaluate(detector, test_set, n_jobs=jobs or -1, progress=True)
    print(f"On {len(test_set)} new scenes:\n")
    print_evaluation(evaluation)
    figures = _draw_figures(detector, test_set, evaluation)
    for name, figure in zip(_FIGURE_NAMES, figures, strict=True):
        save_figure(figure, out / name, guard)
    for path, content in scene_files.items():
        guard.write_content(path, content)
    detector.save(model_path, overwrite=overwrite)
    print_message(f"Wrote the figures boxes.png, parts.png and steps.png in {out}")
    print_message("Use demo.semx, training-scenes and new-scenes there to try the other commands.")


def _encode_scenes(scenes: Dataset, directory: Path) -> dict[Path, bytes]:
    """Return the content of a PNG file for each scene, and of a CSV file of their boxes."""
    import cv2

    from semx.outputs.rows import write_csv

    contents, rows = {}, []
    for scene_index, scene in enumerate(scenes):
        pixels, annotations = scene.load()
        name = f"{scene_index:02}.png"
        contents[directory / name] = cv2.imencode(".png", pixels[..., ::-1])[1].tobytes()
        rows += [(name, annotation.label, *annotation.box) for annotation in annotations]
    write_csv(("image", "label", "x0", "y0", "x1", "y1"), rows, stream := io.StringIO())
    return contents | {directory / "boxes.csv": stream.getvalue().encode()}


def _draw_figures(
    detector: Detector, test_set: Dataset, evaluation: Evaluation
) -> Iterator[Figure]:
    """Yield the figures in the order of `_FIGURE_NAMES`."""
    from matplotlib.figure import Figure

    from semx.plots import plot_detections, plot_explanation, plot_parts

    figure = Figure(figsize=(11, 4), layout="constrained")
    for label, ax in zip(detector.classes, figure.subplots(1, 3), strict=True):
        plot_parts(detector.part_graph(label), ax).set_title(label)
    yield figure

    image, label = test_set[0].image, test_set[0].annotations[0].label
    yield plot_explanation(image, detector.trace(image, label), detector, Figure())

    figure = Figure(figsize=(12, 6.2), layout="constrained")
    min_score = detector.options().min_score
    axes = figure.subplots(2, 3).flat
    for ax, example, result in zip(axes, test_set, evaluation.results, strict=False):
        detections = [
            detection for detection in result.detections or () if detection.score >= min_score
        ]
        plot_detections(example.image, detections, ax, classes=detector.classes)
    yield figure
