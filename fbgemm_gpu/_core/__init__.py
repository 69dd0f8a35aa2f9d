"""Tables, row sources, row optimizers and the step that joins them."""
