"""A run's folder: what is where, its lock and its metrics."""
