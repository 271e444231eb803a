"""Message passing: belief propagation, its tree-reweighted variants and their MAP counterparts.

Backends      `sum_product` (bp, trbp), `convergent` (ctrw), `max_product` (max-product, trws)
Edge weights  `weight_selection` chooses from `edge_weights` and `weight_optimization`
Engines       `engine` and `binary` own the messages of one run; `state` stores them in a result
Setup         `dynamic_range` handles extreme log-potentials; `initial_messages` warm starts
Kernels       `kernels` computes and schedules messages; `tables` lays out its working tables
ctrw          `dual_descent` combines sweeps, `newton` (on `edge_entries`) and `norm_product`
MAP           `max_engines` runs and decodes batches of iterations; `repair` handles hard zeros

All of them work on the pairwise form of a model, from `semx.inference.graph`.
"""
