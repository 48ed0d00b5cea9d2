"""Scores, error analysis, calibration, learning curves and the report."""
