"""Corpora: segments in their documents, read from any format.

Start at `corpus.py` for the data types, `reading.py` for the entry points, and `formats.py` for the table of readers.
"""
