"""From sentences to tokens: wording, chat templates and tokenizers."""
