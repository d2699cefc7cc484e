"""Converts between a layer and one module's weights of a Hugging Face model, given the model's config.

transformers' source is the authority on what a config means. In reading order:

    families.py     one entry for each family of models: its defaults, and how its modules differ
    config.py       typed access to a config, with errors that name the key
    attention.py and the other files that are named for a layer
                    each turns a config into a `Description`: the layer's arguments, and where each weight goes
    rope.py         the RoPE arguments, from their old and new spellings
    weights.py      the `Description`, and the conversion of its weights in both directions
    convertible.py  `from_hf` and `to_hf`

The layers import this package, so it never imports them.
"""
