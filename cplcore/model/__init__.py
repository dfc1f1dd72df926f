"""The model: its network, LoRA and packed pass, and the checkpoints and adapters that it is read from."""
