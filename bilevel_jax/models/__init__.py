"""Frozen language models: the `Backbone` interface, T5, LoRA, loading and tokenizers."""
