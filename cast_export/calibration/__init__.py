"""Calibration: record activations, probe heads, fit strengths and validate the plan."""
