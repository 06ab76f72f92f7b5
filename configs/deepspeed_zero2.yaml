# An overlay: shard the optimizer's state and the gradients over the ranks.
#   lit-difrl fit --config RECIPE --config deepspeed_zero2 --trainer.devices 8
trainer:
  strategy:
    class_path: lit_difrl.training.strategy.ZeRO
    init_args: {stage: 2}
