"""`cpl run`: several commands in order, from a TOML recipe. To read it, start with `pipeline.py`."""
