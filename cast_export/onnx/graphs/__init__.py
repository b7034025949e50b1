"""Graph construction: the embedding, the decoder and the vision encoders, from config and weights."""
