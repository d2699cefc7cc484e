"""A whole language model around pallas_attn's layers, which loads from and saves to Hugging Face's files.

In reading order:

    families.py         the models that run, and how each differs from Llama outside its attention
    files.py            the config, tokenizer and weights, from a folder or the hub
    parts.py            the norm, the linear map and the MLP
    experts.py          the mixture of experts
    language_model.py   the block and the model
    decoding.py         the prefill in chunks, and sampling
    texts.py            when each text ends, and when Phi needs a second prefill
    saving.py           the way back to a folder that transformers loads
"""
