"""Batched generation with a KV cache. Read `scheduler.py`, `batch.py` and `engine.py` first, in that order."""
