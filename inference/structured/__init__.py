"""Inference on models with structured factors.

Entry point   `dispatch` routes each method to native message passing or to a dense model
Backends      `sum_product` (bp, with `factor_beliefs`), `max_product`, and `chains` (gibbs)
auto          `selection`, with a quick test of the `treewidth`
Engine        `engine` owns the messages of one run; `layout` and `schedule` order them;
              `dense_part` couples them to the dense factors; `kernels` computes them
Dense models  `decomposed` runs any backend on a decomposition, and maps the result back
"""
