"""Latent attention: softmax attention of many heads over one compressed cache."""
