"""Preference data: sampling and scoring candidates, selecting pairs from them, and reading pair files."""
