"""Segments in their documents, from any format."""
