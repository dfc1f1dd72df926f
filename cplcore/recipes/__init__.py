"""`cpl run`: several commands in order, from a TOML recipe."""
