"""States, packing, the chunked head and the update: all that objectives share."""
