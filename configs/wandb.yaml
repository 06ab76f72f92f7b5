# An overlay: lit-difrl fit --config RECIPE --config wandb [--wandb.name NAME]
# It needs `pip install wandb`, and `wandb login` unless it is offline.
wandb:
  enabled: true
  # project: lit-difrl
  # group: my-sweep
  # name: the run folder's name
  # offline: true
