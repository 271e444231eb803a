# %% [markdown]
# # Decoding an LDPC code
#
# A low-density parity-check code is a factor graph: each check requires an even number of ones
# among its bits, and the channel gives each bit a unary potential. Decoding is inference.
#
# A check on 12 bits would be a table of 4,096 entries. `ParityFactor` stores none, and computes its
# messages in time linear in the number of bits. Our code has 1,200 bits, each in 3 of 300 checks.

# %%
import matplotlib.pyplot as plt
import numpy as np

from semx.factors import FactorModel, ParityFactor
from semx.inference import infer, infer_map

BIT_COUNT, BIT_DEGREE, CHECK_DEGREE = 1200, 3, 12
RATE = 1 - BIT_DEGREE / CHECK_DEGREE

rng = np.random.default_rng(0)
permutations = [rng.permutation(BIT_COUNT) for _ in range(BIT_DEGREE)]
checks = np.concatenate(permutations).reshape(-1, CHECK_DEGREE)
code = FactorModel.from_factors([2] * BIT_COUNT, [(checks, ParityFactor())])

# %% [markdown]
# ## One frame
#
# The code is linear and the channel symmetric, so every codeword has the same error rate, and we
# can always send zeros. A 0 is sent as +1 and a 1 as -1, and Gaussian noise is added.
# `replace_unary` gives the code new log-likelihoods and reuses everything else.


# %%
def receive_frame(snr_db: float) -> FactorModel:
    """Return the posterior of the bits, at `snr_db` of energy per information bit over noise."""
    variance = 1 / (2 * RATE * 10 ** (snr_db / 10))
    samples = rng.normal(1, variance**0.5, BIT_COUNT)
    return code.replace_unary(np.outer(samples, [1, -1]) / variance, log=True)


def count_errors(scores: np.ndarray) -> int:
    """Count the bits whose state 1 has the higher score."""
    return int(scores.reshape(-1, 2).argmax(axis=1).sum())


frame = receive_frame(3.5)
beliefs = infer(frame, "bp")
print(f"{count_errors(frame.log_unary)} errors before decoding")
print(f"{count_errors(beliefs.marginals.flat)} errors after {beliefs.iterations} iterations")

# %% [markdown]
# ## The error-rate curve
#
# `bp` is the sum-product decoder, and `max-product` without damping is the min-sum decoder. Where
# it fails, `max-product` still returns its decisions, with `feasible` false, so their errors can
# be counted. With `tol=0`, each frame gets a fixed number of iterations and no warning.

# %%
SNRS_DB = np.arange(1, 3.6, 0.5)
FRAME_COUNT = 50
OPTIONS = {"max_iter": 30, "tol": 0, "damping": 0}

error_rates = {"No decoding": [], "Min-sum": [], "Sum-product": []}
failure_rates = []
for snr_db in SNRS_DB:
    frames = [receive_frame(snr_db) for _ in range(FRAME_COUNT)]
    decisions = infer_map(frames, "max-product", **OPTIONS)
    error_counts = (
        [count_errors(frame.log_unary) for frame in frames],
        [result.assignment.sum() for result in decisions],
        [count_errors(result.marginals.flat) for result in infer(frames, "bp", **OPTIONS)],
    )
    for rates, counts in zip(error_rates.values(), error_counts, strict=True):
        rates.append(np.mean(counts) / BIT_COUNT)
    failure_rates.append(np.mean([not result.feasible for result in decisions]))

_, (bit_ax, frame_ax) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
for label, rates in error_rates.items():
    bit_ax.plot(SNRS_DB, rates, "o-", label=label)
bit_ax.set_yscale("log", nonpositive="mask")
bit_ax.set(xlabel="Eb/N0, dB", ylabel="Bit error rate")
bit_ax.legend()
frame_ax.plot(SNRS_DB, failure_rates, "o-", color="C1")
frame_ax.set(xlabel="Eb/N0, dB", ylabel="Min-sum frames that violate a check")

# %% [markdown]
# Below 2 dB the checks barely help, and min-sum, whose messages are overconfident, adds errors.
# Above that, the error rate falls by orders of magnitude within about 1 dB, and sum-product needs
# less signal than min-sum. A point without any error is not drawn.

# %%
plt.show()
