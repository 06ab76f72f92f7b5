# An overlay: lit-difrl fit --config RECIPE --config tensorboard
# It needs `pip install tensorboard`. Watch with: tensorboard --logdir runs
tensorboard:
  enabled: true
