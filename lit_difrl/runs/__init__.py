"""Every file of a run folder is written and read here. `files` has their names and versions."""
