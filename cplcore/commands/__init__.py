"""What each verb of `cpl` does, from its options to its files. `verbs.py` lists them."""
