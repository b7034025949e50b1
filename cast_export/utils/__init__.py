"""Model-independent utilities: the cache, progress bars, distributed runs and text formatting."""
