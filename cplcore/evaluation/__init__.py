"""Evaluation: `evaluate.py` scores a model, `scoring.py` any systems' outputs, and `report.py` shows the results."""
