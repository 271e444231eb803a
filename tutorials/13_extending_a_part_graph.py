# %% [markdown]
# # Extending a trained part graph with your own factors
#
# A detector's part graph says where each part of an object is, or that it is missing. It does not
# say why. This tutorial multiplies it by a small model of occlusion, to infer which side of an
# object is hidden. Nothing is retrained.

# %%
import matplotlib.pyplot as plt
import numpy as np

import semx
from semx.factors import FactorModel, OrFactor
from semx.inference import infer

training_set = semx.render_scenes(4, seed=0, classes=["cart"], objects=(2, 2))
detector = semx.Detector("paper").fit(training_set)
graph = detector.part_graph("cart")

# %% [markdown]
# ## Three images
#
# We take one cart, and hide its left or its right end. For each image, `factor_models`
# returns the networks of the detections. A variable is a part, named by its node in the graph. Its
# states are its candidate positions and "missing".

# %%
scene = semx.render_scenes(1, seed=5, classes=["cart"], objects=(1, 1))[0]
x0, y0, x1, y1 = np.round(scene.annotations[0].box).astype(int)
occluder_width = (x1 - x0) * 2 // 5
images = {side: scene.image.copy() for side in ("none", "left", "right")}
images["left"][:, : x0 + occluder_width] = 128
images["right"][:, x1 - occluder_width :] = 128

part_models = {side: detector.factor_models(image, "cart")[0] for side, image in images.items()}
print(part_models["left"], "- part 0 has the states", part_models["left"].names.get_state_names(0))

# %% [markdown]
# ## A model of occlusion
#
# Our own model has the variable "occlusion", and a binary variable "found p" for each part p. A
# part on the hidden side is rarely found. The detector already accounts for parts that are missing
# at the usual rate, so each factor is a ratio to that rate. All parts on a side share one table.

# %%
USUAL_RATE, OCCLUDED_RATE = 0.9, 0.1
ratios = [(1 - OCCLUDED_RATE) / (1 - USUAL_RATE), OCCLUDED_RATE / USUAL_RATE]
tables = {"left": np.ones((3, 2)), "right": np.ones((3, 2))}
tables["left"][1] = tables["right"][2] = ratios

found_names = {part: f"found {part}" for part in graph}
offsets = {part: graph.nodes[part]["mean"][0] for part in graph}
parts_by_side = {
    "left": [part for part in graph if offsets[part] < -0.15],
    "right": [part for part in graph if offsets[part] > 0.15],
}
occlusion_model = (
    FactorModel.from_factors([], [])
    .add_variables({"occlusion": list(images)} | dict.fromkeys(found_names.values(), 2))
    .add_factors([(["occlusion"], [0.8, 0.1, 0.1])])
    .add_factors(
        (["occlusion", found_names[part]], tables[side])
        for side, parts in parts_by_side.items()
        for part in parts
    )
)

# %% [markdown]
# ## The product
#
# Each "found" variable is defined by a table of zeros and ones on its part. Both models then have
# variables with those names, and `*` joins them there.


# %%
def add_indicators(model: FactorModel) -> FactorModel:
    """Add the "found" variables to the network of a detection."""
    factors = []
    for part, name in found_names.items():
        is_missing = np.array([state == "missing" for state in model.names.get_state_names(part)])
        factors.append(([part, name], np.column_stack([is_missing, ~is_missing])))
    return model.add_variables(dict.fromkeys(found_names.values(), 2)).add_factors(factors)


models = {side: add_indicators(model) * occlusion_model for side, model in part_models.items()}
results = {side: infer(model, "bp") for side, model in models.items()}

# %% [markdown]
# In each image, the true state of "occlusion" has a belief above 0.9.

# %%
_, axes = plt.subplots(2, 3, figsize=(10, 5), layout="constrained")
for (image_ax, belief_ax), (side, result) in zip(axes.T, results.items(), strict=True):
    image_ax.imshow(images[side], cmap="gray")
    image_ax.set(xlim=(x0 - 20, x1 + 20), ylim=(y1 + 20, y0 - 20), xticks=[], yticks=[])
    belief_ax.bar(list(images), result.marginals["occlusion"], color="#0072B2")
    belief_ax.set(ylim=(0, 1), xlabel="Occlusion", ylabel="Belief")

# %% [markdown]
# ## Editing, with a warm start
#
# Models are immutable, so an edit returns a new one. Here we replace the prior for a camera whose
# view is often blocked, and ask a new question with a structured factor: was any part found on the
# right? The previous result is a valid warm start, because variables are matched by name. It
# reaches the same beliefs as a cold start.

# %%
right_names = [found_names[part] for part in parts_by_side["right"]]
edited_model = (
    models["left"]
    .replace_factors({("occlusion",): [0.4, 0.3, 0.3]})
    .add_variables({"right end found": 2})
    .add_factors([([*right_names, "right end found"], OrFactor())])
)
warm_result = infer(edited_model, "bp", warm_start=results["left"])
cold_result = infer(edited_model, "bp")
print("Occlusion:", warm_result.marginals["occlusion"].round(3))
print("Right end found:", warm_result.marginals["right end found"][1].round(3))

# %% [markdown]
# `to_networkx` returns the combined graph, for networkx's algorithms and drawing functions, and
# `FactorModel.from_networkx` converts it back.

# %%
combined_graph = edited_model.to_networkx()
print(combined_graph, "- 'occlusion' has degree", combined_graph.degree["occlusion"])

plt.show()
