# %% [markdown]
# # A diagnostic network, from one query to EM
#
# A Bayesian network links the faults of a pump to their symptoms. We query it for one pump, list
# the most probable explanations, diagnose a whole table of inspections, and then learn its
# probabilities back from records with missing values.

# %%
import itertools

import matplotlib.pyplot as plt
import numpy as np
from pgmpy.factors.discrete import TabularCPD
from pgmpy.models import DiscreteBayesianNetwork

from semx.inference import ExactInference, fit_em

# %% [markdown]
# ## The network
#
# Each variable is a noisy OR. It occurs spontaneously with a small probability, and each parent
# that is present causes it independently with the probability given here.

# %%
CAUSES = {
    "old": (0.3, {}),
    "worn_bearing": (0.03, {"old": 0.3}),
    "clogged_filter": (0.15, {}),
    "broken_seal": (0.04, {"old": 0.2}),
    "vibration": (0.05, {"worn_bearing": 0.9}),
    "noise": (0.05, {"clogged_filter": 0.3, "worn_bearing": 0.7}),
    "overheating": (0.02, {"clogged_filter": 0.6, "worn_bearing": 0.5}),
    "low_flow": (0.03, {"broken_seal": 0.7, "clogged_filter": 0.85}),
    "puddle": (0.02, {"broken_seal": 0.8}),
}
FAULTS = ["worn_bearing", "clogged_filter", "broken_seal"]

network = DiscreteBayesianNetwork()
for name, (leak, strengths) in CAUSES.items():
    network.add_node(name)
    network.add_edges_from([(parent, name) for parent in strengths])
    parent_states = np.array(list(itertools.product((0, 1), repeat=len(strengths))))
    absent = (1 - leak) * np.prod(1 - parent_states * list(strengths.values()), axis=1)
    state_names = {variable: ["no", "yes"] for variable in [name, *strengths]}
    parent_sizes = [2] * len(strengths)
    network.add_cpds(
        TabularCPD(name, 2, [absent, 1 - absent], [*strengths], parent_sizes, state_names)
    )

# %% [markdown]
# ## One query
#
# `ExactInference` takes the calls of pgmpy's `VariableElimination`. Low flow makes a clogged filter
# more probable than not. A puddle points to the seal, which explains the low flow away: the
# probability of a clogged filter falls below a quarter.

# %%
engine = ExactInference(network)
flow_only = engine.query(["clogged_filter"], {"low_flow": "yes"})
with_puddle = engine.query(["clogged_filter"], {"low_flow": "yes", "puddle": "yes"})
print(flow_only, with_puddle, sep="\n")

# %% [markdown]
# ## The most probable explanations
#
# `map_query` returns one explanation. `find_top_assignments` also shows how close the next ones
# are. For this pump, the best has less than half of the probability.

# %%
symptoms = {
    "vibration": "yes",
    "noise": "no",
    "overheating": "yes",
    "low_flow": "yes",
    "puddle": "no",
}
explanations = engine.find_top_assignments(4, symptoms)
print(explanations[["old", *FAULTS, "_probability"]])

# %% [markdown]
# ## A table of inspections
#
# `draw_samples` simulates 5,000 pumps. An inspection does not see the faults, and skips 30% of the
# other values. `predict_probability` treats each NaN as unobserved, and `predict` completes each
# row with its most probable assignment. That gets all three faults right for over 80% of the pumps.

# %%
rng = np.random.default_rng(0)
pumps = engine.draw_samples(5000, seed=0)
records = pumps.mask(rng.random(pumps.shape) < 0.3)
inspections = records.drop(columns=FAULTS)

probabilities = engine.predict_probability(inspections, FAULTS)
accuracy = (engine.predict(inspections)[FAULTS] == pumps[FAULTS].astype(str)).all(axis=1).mean()
print(inspections.head(), probabilities.head().round(3), f"accuracy {accuracy:.1%}", sep="\n")

# %% [markdown]
# ## Learning the probabilities
#
# Suppose that we know only the graph, and have `records`, in which 30% of all values are missing.
# Fewer than 5% of its rows are complete. `fit_em` uses every row, and its CPDs have less than half
# of the error of those that are counted in the complete rows.

# %%
structure = DiscreteBayesianNetwork(network.edges)
fitted_networks = {
    "Complete rows only": fit_em(structure, records.dropna(), pseudo_counts=0.5),
    "EM on all rows": fit_em(structure, records, pseudo_counts=0.5),
}


def list_probabilities(model: DiscreteBayesianNetwork) -> np.ndarray:
    """Return the probability of "yes" for each variable and each configuration of its parents."""
    return np.concatenate([model.get_cpds(name).get_values()[1] for name in CAUSES])


true_probabilities = list_probabilities(network)
errors = {
    label: np.abs(list_probabilities(model) - true_probabilities).mean()
    for label, model in fitted_networks.items()
}

_, (likelihood_ax, cpd_ax) = plt.subplots(1, 2, figsize=(9.5, 4.4), layout="constrained")
log_likelihoods = np.array(fitted_networks["EM on all rows"].graph["log_likelihoods"])
likelihood_ax.plot(log_likelihoods / len(records), color="#0072B2", marker="o")
likelihood_ax.set(xlabel="EM iteration", ylabel="Log-likelihood of a row")
likelihood_ax.locator_params(axis="x", integer=True)
styles = {"color": "#D55E00", "marker": "s"}, {"color": "#0072B2", "marker": "o"}
for style, (label, model) in zip(styles, fitted_networks.items(), strict=True):
    legend = f"{label}: mean error {errors[label]:.3f}"
    cpd_ax.scatter(true_probabilities, list_probabilities(model), label=legend, **style)
cpd_ax.axline((0.5, 0.5), slope=1, color="0.7", linewidth=1, zorder=0)
cpd_ax.set(xlabel="True probability", ylabel="Fitted probability")
cpd_ax.legend()

plt.show()
