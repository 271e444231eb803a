"""Several assignments of one model: random samples, and the most probable."""
