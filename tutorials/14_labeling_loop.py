# %% [markdown]
# # The labeling loop: from two boxes to a detector that counts
#
# You draw two boxes, and semx proposes the others. You correct them and train. The model then
# selects the images to label next, and proposes their boxes.
#
# The example uses photographs that scikit-image includes: Greek coins from Pompeii (Brooklyn
# Museum; no known copyright restrictions), cut into eight images of three coins, and a cup of
# coffee (Rachel Michetti, CC0). Its exemplar boxes are model-labelled. The first run downloads
# DINOv2 (88 MB).

# %%
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import matplotlib.pyplot as plt
import numpy as np
from scipy import ndimage
from skimage import data, io

import semx

# %% [markdown]
# For your own images, edit the next cell. You need at least eight, and the first three in
# alphabetical order must contain objects. The script then pauses for your corrections.

# %%
IMAGE_DIRECTORY = None  # Such as "~/photos". Labels and the model are written to ./labeling-loop.
LABEL = "coin"
EXEMPLAR_BOXES = [(22, 35, 67, 74), (131, 28, 179, 74)]  # (x0, y0, x1, y1) in the first image.
PRESET = "sift"  # The fastest, and sufficient for coins. None selects a preset from the data.
BATCH_SIZE = 2  # The number of images to correct in the second round, and in the test set.


# %%
def write_example_images(directory: Path) -> Path:
    directory.mkdir()
    rows = np.split(data.coins(), [84, 150, 224])
    halves = map(np.hsplit, rows, [[185], [180], [180], [208]], strict=True)  # Between coins.
    images = [image for pair in halves for image in pair]
    images.insert(5, data.coffee()[::4, ::4])
    for index, image in enumerate(images):
        io.imsave(directory / f"{index}.png", image)
    return directory


temporary_directory = tempfile.TemporaryDirectory()
if IMAGE_DIRECTORY is None:
    output_directory = Path(temporary_directory.name)
    image_directory = write_example_images(output_directory / "images")
else:
    output_directory, image_directory = Path("labeling-loop"), Path(IMAGE_DIRECTORY).expanduser()

suffixes = {".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
paths = sorted(path for path in image_directory.iterdir() if path.suffix.lower() in suffixes)
initial_paths, pool_paths, test_paths = paths[:3], paths[3:-BATCH_SIZE], paths[-BATCH_SIZE:]

# %% [markdown]
# ## 1. Find objects from exemplars
#
# `ExemplarFinder` needs no training. From two coins, it finds most of the nine in the first three
# images, with no false positive. The command is
# `semx find IMAGE --box 22,35,67,74 --box 131,28,179,74 --in DIRECTORY`.


# %%
def show_detections(title: str, paths: list[Path], detection_lists: list) -> None:
    figure, axes = plt.subplots(1, len(paths), figsize=(11, 3), layout="compressed", squeeze=False)
    figure.suptitle(title)
    for ax, path, detections in zip(axes[0], paths, detection_lists, strict=True):
        ax.imshow(semx.draw_detections(path, detections))
        ax.set(title=path.name, xticks=[], yticks=[])


finder = semx.ExemplarFinder(paths[0], EXEMPLAR_BOXES, label=LABEL)
proposals = [finder.find(path) for path in initial_paths]
show_detections("Proposals from the exemplars", initial_paths, proposals)

# %% [markdown]
# ## 2. Export, correct and read back
#
# We export PASCAL VOC files, which labelImg and CVAT open. The other formats are `"yolo"`,
# `"coco-dataset"` and `"label-studio"`. An exported file is a prediction until it is edited, so
# save every file in the labeling tool, even if its boxes are correct.
#
# In the example, a function simulates the corrections. It computes reference boxes with a
# threshold, as tutorial 5 does. Then it deletes the proposals that match none of them, and adds the
# reference boxes that no proposal matches.

# %%
MAX_EDGE_ERROR = 6  # In pixels. A proposal that is closer to a reference box is accepted.
CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")


def compute_reference_boxes(image: np.ndarray) -> list[tuple[int, int, int, int]]:
    if image.ndim == 3:  # Only the image without coins has color.
        return []
    mask = ndimage.white_tophat(image, size=75) > 50
    mask = ndimage.binary_opening(ndimage.binary_fill_holes(mask), iterations=3)
    slices = ndimage.find_objects(ndimage.label(mask)[0])
    return [(x.start, y.start, x.stop, y.stop) for y, x in slices if y.stop - y.start > 25]


def simulate_corrections(xml_path: Path, image_path: Path, detections: list) -> None:
    reference_boxes = compute_reference_boxes(io.imread(image_path))
    boxes = np.reshape([detection.box for detection in detections], (-1, 1, 4))
    matches = (abs(boxes - np.reshape(reference_boxes, (-1, 4))) < MAX_EDGE_ERROR).all(axis=2)
    root = ElementTree.parse(xml_path).getroot()
    for element, row in zip(root.findall("object"), matches, strict=True):
        if not row.any():
            root.remove(element)
    missing_indices = np.flatnonzero(~matches.any(axis=0))
    for index in missing_indices:
        element = ElementTree.SubElement(root, "object")
        ElementTree.SubElement(element, "name").text = LABEL
        box_element = ElementTree.SubElement(element, "bndbox")
        corners = np.add(reference_boxes[index], (1, 1, 0, 0))  # VOC counts pixels from 1.
        for tag, value in zip(CORNER_TAGS, corners, strict=True):
            ElementTree.SubElement(box_element, tag).text = str(value)
    ElementTree.ElementTree(root).write(xml_path)
    deleted_count = np.count_nonzero(~matches.any(axis=1))
    print(f"{image_path.name}: {deleted_count} deleted, {len(missing_indices)} added")


def label_images(name: str, paths: list[Path], detection_lists: list) -> semx.Dataset:
    """Export the detections to the subdirectory `name`, and return the corrected annotations."""
    label_directory = output_directory / name
    if not label_directory.exists():  # A second run reuses your corrections.
        semx.export_detections(
            paths, detection_lists, label_directory, format="voc", classes=[LABEL]
        )
    if IMAGE_DIRECTORY is None:
        for path, detections in zip(paths, detection_lists, strict=True):
            simulate_corrections(label_directory / f"{path.stem}.xml", path, detections)
    else:
        input(f"Correct and save the files in {label_directory}, then press Enter.")
    return semx.load_dataset(label_directory)


initial_set = label_images("round-1", initial_paths, proposals)
print(initial_set)

# %% [markdown]
# ## 3. Train
#
# Training holds out some images at a time, and reports the accuracy on them. The notes say when
# there are too few objects for a reliable estimate, as here. The command is
# `semx train round-1/ -o model.semx`.

# %%
detector = semx.Detector(PRESET).fit(initial_set)
training_report = detector.training_report
metrics = training_report.held_out.by_class[LABEL]
print(f"{training_report.preset}, on {metrics.objects} held-out objects:")
print(f"AP {metrics.ap:.2f}, precision {metrics.precision:.2f}, recall {metrics.recall:.2f}")
print(*training_report.notes, sep="\n")

# %% [markdown]
# ## 4. Select the next images, and update
#
# An image's uncertainty is its expected number of false positives and missed objects. Here the cup
# has the highest, because it is round and unlike any training image. Saved without boxes, it
# becomes a negative.
#
# `update` learns from the corrected images alone, without the previous ones. The commands are
# `semx detect model.semx DIRECTORY --uncertain 2 --format voc --out round-2/` and
# `semx train round-2/ --update model.semx`.

# %%
uncertainties = dict(semx.select_uncertain_images(detector, pool_paths, BATCH_SIZE))
for path, uncertainty in uncertainties.items():
    print(f"{path.name}: uncertainty {uncertainty:.2f}")

selected_paths = list(uncertainties)
selected_detections = list(detector.detect_many(selected_paths))
show_detections("The most uncertain images", selected_paths, selected_detections)

detector.update(label_images("round-2", selected_paths, selected_detections))
detector.save(output_directory / "model.semx")
print(*detector.training_report.notes, sep="\n")

# %% [markdown]
# ## 5. Evaluate, and inspect the errors
#
# An update holds out no images, so we label a test set that training never sees. Its boxes start as
# the finder's proposals: the detector's own would bias the result in its favor. On the six test
# coins, the AP is above 0.9. The command is `semx evaluate model.semx test/`.

# %%
test_set = label_images("test", test_paths, [finder.find(path) for path in test_paths])
evaluation = semx.evaluate(detector, test_set, classify=False)
test_metrics = evaluation.compute_report().overall
print(f"AP {test_metrics.ap:.2f}, F1 {test_metrics.f1:.2f}, count error {test_metrics.count_mae}")
print(f"The best threshold is {test_metrics.best_threshold}, with F1 {test_metrics.best_f1:.2f}")

# %% [markdown]
# `draw_errors` shows the worst false positives and misses, each with its cause. The test coins are
# easy, so we set `min_score` to 0, which also shows the false positives that the threshold drops.

# %%
_, ax = plt.subplots(figsize=(11, 5), layout="constrained")
ax.imshow(evaluation.draw_errors(min_score=0, max_count=6))
ax.set_axis_off()

# %% [markdown]
# ## 6. Count
#
# The count is within one of the photograph's 24 coins. The command is
# `semx detect model.semx DIRECTORY --counts`, which also takes a video.

# %%
detection_lists = detector.detect_many(paths)
counts = {path.name: len(items) for path, items in zip(paths, detection_lists, strict=True)}
print(counts, "- total:", sum(counts.values()))
temporary_directory.cleanup()

plt.show()
