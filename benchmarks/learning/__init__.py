"""Whether training with these equations helps. docs/learning.md has the results."""
