"""Diagnostics of an edge scorer, for mistakes that would otherwise go unnoticed."""
