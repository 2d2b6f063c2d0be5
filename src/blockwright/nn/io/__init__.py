"""`bw.save` and `bw.load`: a model and its layouts in one safetensors file.

Start with `saving`. `checkpoint` writes, reads and verifies the file, `restoring` puts its contents
into a model, and `architecture` rebuilds a transformers model from its stored config.
"""
