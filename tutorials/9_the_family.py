# %% [markdown]
# # Baseline models, segmentation and retrieval
#
# semx includes five baselines for the shape model, which differ in how much geometry they model:
#
# | Model | Geometry | Supervision |
# |---|---|---|
# | `naive-bayes`, `bag-of-words` | None | Image labels |
# | `agarwal-roth` | Quantized relations between pairs of fragments | Boxes |
# | `implicit-shape` | Each visual word's offset from the object center | Boxes |
# | `constellation` | A joint Gaussian over a few parts | Image labels |
#
# `Detector(model="implicit-shape")` trains one with its default settings. To save time, we reduce
# each vocabulary to 200 words of 32 dimensions, and train on eight scenes with a cart and four
# without.

# %%
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np

import semx
from semx import plots
from semx.relatives.catalogue import RELATIVE_NAMES, relative_named


def render_cart_scenes(
    scene_count: int, cart_count: int, seed: int, image_size: tuple[int, int] = (190, 150)
) -> semx.Dataset:
    return semx.render_scenes(
        scene_count,
        seed=seed,
        classes=["cart"],
        objects=(cart_count, cart_count),
        sizes=(70, 90),
        extent=image_size,
    )


training_set = [*render_cart_scenes(8, 1, seed=0), *render_cart_scenes(4, 0, seed=1)]
detectors = {}
for name in RELATIVE_NAMES:
    default_learner = relative_named(name)
    vocabulary = replace(default_learner.vocabulary, words=200, dimensions=32)
    learner = replace(default_learner, vocabulary=vocabulary)
    detectors[name] = semx.Detector(model=learner).fit(training_set)
detectors["semi-explicit"] = semx.Detector("sift").fit(training_set)
recognizers = {name: detector.trained.recogniser for name, detector in detectors.items()}

# %% [markdown]
# ## 1. The effect of geometry
#
# Each model classifies a test image of a cart, and then the same image with its tiles shuffled. The
# word histograms of the two images are similar, so the bag-of-words models accept both. The models
# with geometry reject the shuffled image.

# %%
scene = render_cart_scenes(1, 1, seed=7, image_size=(192, 160))[0]
image = scene.image
tiles = [tile for strip in np.split(image, 4) for tile in np.split(strip, 4, axis=1)]
tile_order = np.random.default_rng(0).permutation(16).reshape(4, 4)
shuffled_image = np.vstack([np.hstack([tiles[index] for index in row]) for row in tile_order])

test_images, scores = (image, shuffled_image), {}
_, axes = plt.subplots(2, len(detectors), figsize=(15, 5), layout="compressed")
for column_axes, (name, detector) in zip(axes.T, detectors.items(), strict=True):
    scores[name] = [detector.classify(test_image).scores["cart"] for test_image in test_images]
    for ax, test_image, score in zip(column_axes, test_images, scores[name], strict=True):
        plots.plot_detections(test_image, detector.detect(test_image), ax, parts=False)
        ax.set_title(f"{name}: {score:.2f}")

# %% [markdown]
# ## 2. Score maps
#
# Naive Bayes has a class posterior for every word. These localize the object approximately,
# although training used no boxes. Agarwal and Roth's sliding window scores high wherever it
# contains the fragments, so its peak is broad. The implicit shape model's votes form a narrow peak,
# and back-projecting them gives the features that support the detection.

# %%
posterior_map = recognizers["naive-bayes"].posterior_map(image, "cart")
detection = detectors["implicit-shape"].detect(image)[0]
object_size = np.sqrt(np.prod(np.subtract(detection.box[2:], detection.box[:2])))
score_maps = {
    name: recognizers[name].heat_map(image, "cart", object_size)
    for name in ("agarwal-roth", "implicit-shape")
}
support = recognizers["implicit-shape"].back_project(image, detection)

_, axes = plt.subplots(1, 4, figsize=(15, 3.6), layout="compressed")
titles = "Word posteriors", "Window scores", "Votes for the center", "Back-projection"
for ax, title in zip(axes, titles, strict=True):
    plots.plot_detections(image, [], ax).set_title(title)
for ax, overlay in zip(axes[:3], [posterior_map, *score_maps.values()], strict=True):
    ax.imshow(overlay, cmap="magma", alpha=0.8, extent=(0, 192, 160, 0), interpolation="bilinear")
axes[3].scatter(*support.positions.T, s=2500 * support.weights, color="white", edgecolors="black")

# %% [markdown]
# ## 3. Weakly supervised parts
#
# The constellation model learns its parts by EM, from image labels alone. It is generative, so we
# can sample carts from it. Each part is drawn as the training patch nearest to the sampled
# appearance, and a sampled part may be occluded.

# %%
constellation_detections = detectors["constellation"].detect(image)
samples = recognizers["constellation"].sample("cart", 3)

_, axes = plt.subplots(1, 4, figsize=(15, 3.4), layout="compressed")
plots.plot_detections(image, constellation_detections, axes[0]).set_title("Detected parts")
for ax, sample in zip(axes[1:], samples, strict=True):
    plots.plot_detections(sample.picture(), [], ax).set_title("Sample")

# %% [markdown]
# ## 4. Segmentation and instance retrieval
#
# `segment` works with every model. It returns a mask for each object that `detect` finds, so the
# result is empty if no detection reaches the threshold. Without training masks, a mask is estimated
# from the detection's geometry and from color.
#
# `ImageIndex` follows Video Google, and retrieves a specific instance instead of a class. The query
# is a rotated crop of one training cart.

# %%
mask = detectors["semi-explicit"].segment(image).mask
indexed_images = {f"scene {i}": example.image for i, example in enumerate(training_set[:6])}
index = semx.ImageIndex().add(indexed_images)
x0, y0, x1, y1 = np.rint(training_set[3].annotations[0].box).astype(int)
query = np.rot90(training_set[3].image[y0:y1, x0:x1])
hit = index.search(query)[0]

_, axes = plt.subplots(1, 3, figsize=(11, 3.6), layout="compressed")
masked_image = np.where(mask[..., None], image, 255 - (255 - image) // 6)
plots.plot_detections(masked_image, [], axes[0]).set_title("Segmentation")
plots.plot_detections(query, [], axes[1]).set_title("Query")
hit_detection = semx.Detection(hit.image, hit.score, hit.box)
plots.plot_detections(indexed_images[hit.image], [hit_detection], axes[2]).set_title("Top hit")

plt.show()
