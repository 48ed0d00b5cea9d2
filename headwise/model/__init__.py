"""The trained model: an edge scorer, and the heads for the other columns."""
