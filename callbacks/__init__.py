"""Examples of your own callbacks. Copy one, and name it by `class_path`; see docs/callbacks.md."""
