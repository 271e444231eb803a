"""Log Z and marginals of a batch of models, with their gradients."""
