"""Metrics, significance, reranking and the report."""
