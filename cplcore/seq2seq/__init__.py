"""Encoder-decoder translators: T5, mBART, M2M-100 and NLLB, and the Transformer, MEGA and LightConv from scratch."""
