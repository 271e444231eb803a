# %% [markdown]
# # A conditional random field on top of a neural network
#
# A network that classifies each item on its own ignores what the neighbors say. A CRF layer adds
# that knowledge, and it is differentiable, so the network and the layer train together.
#
# This tutorial needs torch: `pip install -e ".[torch]"`.

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.datasets import load_digits

from semx.factors import FactorModel, grid_edges
from semx.inference.differentiable.torch_layers import ChainCRF, ModelDistribution

rng = np.random.default_rng(0)
torch.manual_seed(0)

# %% [markdown]
# ## Reading sequences of digits
#
# The images are scikit-learn's 8x8 handwritten digits (Alpaydin and Kaynak), with heavy noise. In
# each sequence, a digit exceeds the previous one by 1, 2 or 3, modulo 10. Sequences have 6 to 12
# digits and are padded to 12. The training and test sequences use different images.

# %%
digits = load_digits()
STEP_PROBABILITIES = [0.8, 0.15, 0.05]


def make_sequences(count: int, image_indices: np.ndarray) -> tuple[torch.Tensor, ...]:
    """Return the images, the digits, and a mask that is false for padding."""
    steps = rng.choice([1, 2, 3], (count, 12), p=STEP_PROBABILITIES)
    tags = (rng.integers(10, size=(count, 1)) + steps.cumsum(axis=1)) % 10
    images = rng.normal(0, 0.4, (count, 12, 64))
    for digit in range(10):
        examples = digits.data[image_indices[digits.target[image_indices] == digit]] / 16
        images[tags == digit] += rng.choice(examples, (tags == digit).sum())
    mask = np.arange(12) < rng.integers(6, 13, (count, 1))
    return torch.tensor(images, dtype=torch.float32), torch.tensor(tags), torch.tensor(mask)


training_indices, test_indices = np.split(rng.permutation(len(digits.data)), [1200])
training_set, test_set = make_sequences(2000, training_indices), make_sequences(500, test_indices)

# %% [markdown]
# We know which digits can follow each other, and pass that as a hard constraint. The layer learns
# how probable each allowed step is. Calling it returns a distribution over sequences, whose
# negative log-likelihood is the loss. The baseline is the same network with a softmax per digit.

# %%
step_sizes = (np.arange(10) - np.arange(10)[:, None]) % 10
is_allowed = (step_sizes >= 1) & (step_sizes <= 3)
crf = ChainCRF(10, allowed_transitions=is_allowed)
networks = torch.nn.ModuleDict()
for name in ("Softmax", "CRF"):
    networks[name] = torch.nn.Sequential(
        torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10)
    )

optimizer = torch.optim.Adam([*networks.parameters(), *crf.parameters()], lr=0.02)
for _ in range(200):
    rows = torch.randint(2000, (32,))
    images, tags, mask = (tensor[rows] for tensor in training_set)
    softmax_loss = torch.nn.functional.cross_entropy(networks["Softmax"](images[mask]), tags[mask])
    crf_loss = crf(networks["CRF"](images), mask).compute_nll(tags).mean()
    optimizer.zero_grad()
    (softmax_loss + crf_loss).backward()
    optimizer.step()

# %% [markdown]
# The CRF makes less than half as many errors. Most of the baseline's sequences break the rule, and
# none of the CRF's do. `compute_marginals` gives its confidence in each digit.

# %%
images, tags, mask = test_set
with torch.no_grad():
    distribution = crf(networks["CRF"](images), mask)
    softmax_probabilities = networks["Softmax"](images).softmax(-1)
    probabilities = {"Softmax": softmax_probabilities, "CRF": distribution.compute_marginals()}
    predictions = {"Softmax": softmax_probabilities.argmax(-1), "CRF": distribution.decode()}

error_rates, invalid_fractions = {}, {}
for name, predicted in predictions.items():
    error_rates[name] = (predicted != tags)[mask].float().mean().item()
    is_invalid = ~is_allowed[predicted[:, :-1], predicted[:, 1:]] & mask[:, 1:].numpy()
    invalid_fractions[name] = is_invalid.any(axis=1).mean()
    print(
        f"{name}: {error_rates[name]:.1%} errors, {invalid_fractions[name]:.0%} invalid sequences"
    )

row = mask.all(dim=1).nonzero()[0, 0]
_, axes = plt.subplots(3, figsize=(8, 6), height_ratios=[1, 2.5, 2.5], layout="constrained")
axes[0].imshow(np.hstack(images[row].reshape(12, 8, 8).numpy()), cmap="gray_r", aspect="auto")
axes[0].set(title="Input", xticks=[], yticks=[])
for ax, (name, values) in zip(axes[1:], probabilities.items(), strict=True):
    ax.imshow(values[row].numpy().T, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    ax.scatter(range(12), tags[row].numpy(), s=12, color="#D55E00")
    ax.set(title=f"{name}: probabilities, with the true digits as dots", ylabel="Digit", xticks=[])

# %% [markdown]
# ## Any graph
#
# `ModelDistribution` does the same for any `FactorModel`, and adds tensors to its log-potentials.
# Here the model is a 12x12 grid whose edges share one table. A linear layer scores each noisy
# pixel, and the table learns that neighbors tend to agree. The grid has cycles, so we use `ctrw`.
# The loss is the cross-entropy of its marginals, whose gradient passes through the inference.

# %%
grid = FactorModel.from_pairwise(np.ones((144, 2)), grid_edges(12, 12), np.ones((2, 2)))
pixel_layer, table = torch.nn.Linear(1, 2), torch.zeros(2, 2, requires_grad=True)


def make_images(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return noisy images of 4x4 blocks, and their true pixels, as (count, 144) tensors."""
    blocks = torch.randint(2, (count, 3, 3))
    labels = blocks.repeat_interleave(4, 1).repeat_interleave(4, 2).flatten(1)
    return 2 * labels - 1 + torch.randn(labels.shape), labels


def segment_images(images: torch.Tensor) -> torch.Tensor:
    log_unary = pixel_layer(images[..., None])
    return ModelDistribution(grid, log_unary, table, "ctrw").compute_marginals()


optimizer = torch.optim.Adam([*pixel_layer.parameters(), table], lr=0.1)
for _ in range(30):
    images, labels = make_images(2)
    optimizer.zero_grad()
    loss = -segment_images(images).gather(2, labels[..., None]).log().mean()
    loss.backward()
    optimizer.step()

# %% [markdown]
# The layer removes more than half of the errors of a threshold on each pixel.

# %%
images, labels = make_images(20)
with torch.no_grad():
    foreground = segment_images(images)[..., 1]
pixel_error = ((images > 0) != labels).float().mean().item()
grid_error = ((foreground > 0.5) != labels).float().mean().item()

panels = {
    "Ground truth": labels,
    "Noisy input": images,
    f"Threshold: {pixel_error:.1%} error": images > 0,
    f"Marginals: {grid_error:.1%} error": foreground,
}
_, axes = plt.subplots(1, 4, figsize=(11, 3), layout="constrained")
for ax, (title, values) in zip(axes, panels.items(), strict=True):
    ax.imshow(values[0].reshape(12, 12).numpy(), cmap="gray_r")
    ax.set(title=title, xticks=[], yticks=[])

plt.show()
