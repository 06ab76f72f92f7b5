"""Text, numbers and commands as people read them. Nothing here imports torch."""
