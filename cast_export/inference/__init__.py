"""The torch back end: model loading, packed forward passes, generation and activation recording."""
