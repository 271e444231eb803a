"""MAP inference by minimum cuts.

`backend` selects between `binary_cut` and `roof_dual` for two states, and `move_schedule` for
more, which runs `moves`. `start` provides their initial assignments.
`energy` is the model as they read it, and `min_cut` computes their flows.
"""
