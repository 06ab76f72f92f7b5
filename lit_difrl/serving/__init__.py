"""A model outside the trainer: the HTTP API, and the adapter for lm-eval."""
