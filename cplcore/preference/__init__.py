"""Candidates, their selection, and pair files."""
