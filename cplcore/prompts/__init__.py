"""From a sentence to its tokens.

`prompter.py` words the prompt, unless the row brings one (`conversations.py`). `chat.py` frames it in the model's chat
template, and tokenises it.
"""
