"""The paper's attention analysis and ablations, and the figures plotted from their results."""
