"""Readers that convert an annotation format to rows of `image`, `objects` and `unsure`."""
