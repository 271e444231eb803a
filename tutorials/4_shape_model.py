# %% [markdown]
# # The shape model, step by step
#
# This tutorial follows the stages of `Detector.detect`, from features to boxes, with the `paper`
# preset: Polak and Shashua's semi-explicit shape model (2010) on sparse SIFT features.
#
# We train on four rendered scenes. Their clutter consists of the same wheels and panels as the
# carts, so no single feature identifies a cart. Only the spatial arrangement does.

# %%
import matplotlib.pyplot as plt
import numpy as np

import semx
from semx import plots
from semx.features.dog_sift import DogSift
from semx.inference import TRBP

training_set = semx.render_scenes(4, seed=0, classes=["cart"], objects=(2, 2))
detector = semx.Detector("paper").fit(training_set)

scene = semx.render_scenes(1, seed=5, classes=["cart"], objects=(2, 2))[0]
image = scene.image

# %% [markdown]
# ## 1. Features and parts
#
# SIFT extracts a descriptor at each interest point. Training pools the feature positions of all
# boxes, relative to each box's center and size, and fits a Gaussian mixture to them. Each component
# is a *part*. A Delaunay triangulation connects neighboring parts into a graph.
#
# Training also clusters the descriptors into visual words, and counts how often each word occurs in
# each part, and at which offset. A feature in a new image then has a probability for every part.

# %%
features = DogSift().extract(image)
graph = detector.part_graph("cart")
print(f"{len(features)} features; {len(graph)} parts, connected by {len(graph.edges)} edges")

_, axes = plt.subplots(1, 2, figsize=(11, 4), layout="compressed")
plots.plot_detections(image, [], axes[0]).set_title("Interest points")
axes[0].scatter(*features.positions.T, s=8, color="white", edgecolors="black", linewidths=0.5)
plots.plot_parts(graph, axes[1]).set_title("Parts, at one standard deviation")

# %% [markdown]
# ## 2. Candidates and beliefs
#
# Each feature predicts the positions of its probable parts, and a mode of those predictions is a
# *candidate*. Around each probable object center, the graph becomes a Markov network. A part's
# states are its candidates and "missing". An edge potential is high for two candidates whose offset
# matches that of their parts.
#
# TRBP computes a belief for each candidate, which is high only if candidates of the other parts are
# consistent with it. Most candidates have a low belief and are discarded. Each of the others votes
# for the object center that it implies.

# %%
trace = detector.trace(image, "cart")
top_2_trace = trace.best(2)
print(*top_2_trace.networks, sep="\n")

_, axes = plt.subplots(1, 2, figsize=(11, 4.6), layout="compressed")
plots.plot_votes(image, top_2_trace.networks[0], axes[0], part=0)
axes[0].set_title("Part 0, in the top network")
plots.plot_votes(image, top_2_trace, axes[1]).set_title("All parts, in the top two networks")

# %% [markdown]
# The network is also available as a pgmpy model, which you can edit or pass to another engine.

# %%
network = detector.markov_network(image, "cart")
marginal = TRBP(network, tol=1e-4).query([0]).values
print("The beliefs of part 0, with 'missing' last:", marginal.round(2))

# %% [markdown]
# ## 3. Votes, centers and scores
#
# Without the belief filter, every candidate votes: each wheel as both a front and a rear wheel, and
# the clutter too. The filter more than doubles the fraction of votes near a true center.
#
# Mean shift finds the peaks of the vote density, which still include false positives. A peak's
# score is not its height. It compares the network's value for the candidates that voted for the
# peak with its value when all parts are missing. That score separates the two carts from the rest.

# %%
top_5_trace = trace.best(5)
_, axes = plt.subplots(1, 3, figsize=(13, 3.9), layout="compressed")
plots.plot_heat_map(image, top_5_trace, axes[0], filtered=False).set_title("All votes")
plots.plot_heat_map(image, top_5_trace, axes[1]).set_title("Filtered votes")
plots.plot_scores(top_5_trace, axes[2])

true_boxes = np.array([annotation.box for annotation in scene.annotations])
true_centers = (true_boxes[:, :2] + true_boxes[:, 2:]) / 2
votes = np.concatenate([solved_network.votes for solved_network in top_2_trace.networks])
voter_mask = np.concatenate([solved_network.voters for solved_network in top_2_trace.networks])
is_near_center = np.linalg.norm(votes[:, None] - true_centers, axis=2).min(axis=1) < 20
print(f"Within 20 pixels of a true center: {is_near_center.mean():.0%} of all votes,", end=" ")
print(f"{is_near_center[voter_mask].mean():.0%} of the filtered votes")

# %% [markdown]
# ## 4. Boxes
#
# The class's typical box is translated and scaled to fit the detected parts. Both carts are
# detected, with no false positive. `semx explain MODEL IMAGE` draws these stages for any image.

# %%
detections = detector.detect(image)
print(*detections, sep="\n")

_, axes = plt.subplots(1, 2, figsize=(11, 4.4), layout="compressed")
plots.plot_found_parts(image, detections, detector, axes[0]).set_title("Detected parts")
plots.plot_detections(image, detections, axes[1], parts=False).set_title("Detections")

plt.show()
