# An overlay for opdlm or quickstart: start at blocks of one with a shift, where the student is
# its teacher, and widen them. The last third of the run is at blocks of four.
model:
  policy:
    block_size: null  # so that `validate` takes a saved model's own
    shift: true
schedules:
  block_size: {start: 1, end: 4, curve: sin}
