# %% [markdown]
# # A detector for your own images
#
# A dozen boxes can be enough for training. We use one image of Greek coins from Pompeii, which
# scikit-image includes (Brooklyn Museum; no known copyright restrictions). Its upper half is the
# training set, and its lower half is the test set.

# %%
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy import ndimage
from skimage import data, io

import semx
from semx import plots

training_image, test_image = np.split(data.coins(), [150])

# %% [markdown]
# ## 1. Boxes
#
# You would draw boxes in an annotation tool. Here they are computed: the coins are brighter than
# the background, so a threshold separates them after a correction for uneven illumination.
#
# A box is `(x0, y0, x1, y1)` in pixels. Annotate *every* object of the class, because everything
# outside the boxes is learned as background, unless you pass `partial_labels=True` to `fit`.


# %%
def find_coin_boxes(image: np.ndarray) -> list[tuple[int, int, int, int]]:
    corrected_image = ndimage.white_tophat(image, size=75)
    mask = ndimage.binary_fill_holes(corrected_image > 50)
    component_labels, _ = ndimage.label(ndimage.binary_opening(mask, iterations=3))
    boxes = [(x.start, y.start, x.stop, y.stop) for y, x in ndimage.find_objects(component_labels)]
    return [box for box in boxes if box[3] - box[1] > 25]  # Smaller components are highlights.


training_boxes = find_coin_boxes(training_image)

# %% [markdown]
# ## 2. A dataset directory
#
# `load_dataset` recognizes the common formats, including PASCAL VOC, COCO, YOLO and a directory for
# each class. The simplest is a CSV file next to the images. Print the dataset before training, to
# check what was read.

# %%
temporary_directory = tempfile.TemporaryDirectory()
data_directory = Path(temporary_directory.name)
io.imsave(data_directory / "coins.png", training_image)
rows = [("coins.png", "coin", *box) for box in training_boxes]
box_table = pd.DataFrame(rows, columns=["image", "label", "x0", "y0", "x1", "y1"])
box_table.to_csv(data_directory / "boxes.csv", index=False)

training_set = semx.load_dataset(data_directory)
print(training_set)

# %% [markdown]
# ## 3. Train, save and detect
#
# The equivalent commands are `semx train DIRECTORY --preset sift -o coins.semx` and
# `semx detect coins.semx IMAGE`. We name the `sift` preset, because it needs no download.

# %%
semx.Detector("sift").fit(training_set).save(data_directory / "coins.semx")

detector = semx.Detector.load(data_directory / "coins.semx")
temporary_directory.cleanup()
detections = detector.detect(test_image)
print(*detections[:3], sep="\n")

_, (training_ax, test_ax) = plt.subplots(2, figsize=(8, 7), layout="constrained")
plots.plot_detections(training_image, [], training_ax).set_title("Training: computed boxes")
for x0, y0, x1, y1 in training_boxes:
    training_ax.plot([x0, x1, x1, x0, x0], [y0, y0, y1, y1, y0], color="#56B4E9")
plots.plot_detections(test_image, detections, test_ax, parts=False).set_title("Test: detections")

# %% [markdown]
# ## 4. Evaluate
#
# `Dataset.from_arrays` takes images and boxes that are already in memory. On the twelve test coins,
# the average precision is above 0.9.

# %%
test_set = semx.Dataset.from_arrays([test_image], [find_coin_boxes(test_image)], "coin")
evaluation = semx.evaluate(detector, test_set)
print(f"Average precision: {evaluation.average_precision('coin'):.2f}")

# %% [markdown]
# ## 5. Add negative images
#
# That test set has the same background and illumination as the training set. To measure false
# positives, we run the detector on two images without coins. Then we retrain it with two *other*
# such images as negatives, which are images without boxes. The false positives score lower, and the
# coins are still detected.

# %%
test_negatives = [data.camera()[::2, ::2], data.coffee()[::2, ::2]]
training_negatives = [data.astronaut()[::2, ::2], data.chelsea()[::2, ::2]]
extended_set = semx.Dataset.from_arrays(
    [training_image, *training_negatives], [training_boxes, [], []], "coin"
)
detectors = {
    "without negatives": detector,
    "with negatives": semx.Detector("sift").fit(extended_set),
}

max_false_positive_scores, average_precisions = {}, {}
for name, detector in detectors.items():
    max_false_positive_scores[name] = max(
        detection.score
        for image in test_negatives
        for detection in detector.detect(image, min_score=0)
    )
    average_precisions[name] = semx.evaluate(detector, test_set).average_precision("coin")
    print(f"{name}: top false positive {max_false_positive_scores[name]:.2f},", end=" ")
    print(f"AP on coins {average_precisions[name]:.2f}")

# %% [markdown]
# For your own data, add images of the expected backgrounds, hold out some images for evaluation,
# and inspect errors with `semx explain`. Omit the preset: `Detector()` selects `sift` or `dinov2`
# from the data. `dinov2` is more accurate on classes with more variation than coins, and downloads
# its weights on first use. Tutorial 14 shows how to label images without drawing every box.

# %%
plt.show()
