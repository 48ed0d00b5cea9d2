"""A sentence with its tree, its drawing and its edge probabilities."""
