# An overlay: shard the optimizer's state, the gradients and the weights over the ranks.
#   lit-difrl fit --config RECIPE --config deepspeed_zero3 --trainer.devices 8
trainer:
  strategy:
    class_path: lit_difrl.training.strategy.ZeRO
    init_args: {stage: 3}
