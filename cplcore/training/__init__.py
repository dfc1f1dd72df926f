"""Training. `trainer.py` is one step and `loop.py` the loop; `run.py` sets both up from a user's data and settings."""
