"""Encoder-decoder translators: T5, mBART, M2M-100 and NLLB, and the Transformer, MEGA and LightConv from scratch.

`config`, `packing`, `layers` and `network` are the model, in that order. `vocabulary` and `prompts` give it its tokens.
`checkpoint` reads a model, and `scratch` makes a new one. A decoder-only model uses nothing of this package.
"""
