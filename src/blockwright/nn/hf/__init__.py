"""Working with Hugging Face transformers, which this file itself does not import.

Start with `attention`, which is `bw.set_attention` and the attention function that it registers.
`masks` reads what a model asks of its attention, without building a dense mask. `loading` is
the one loader of Hugging Face models.
"""
