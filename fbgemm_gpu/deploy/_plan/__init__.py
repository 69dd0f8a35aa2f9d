"""A plan: steps on the values of one item, their fusion and places, and their stored form."""
