# An overlay: ZeRO-3, with the shards in host memory. The least GPU memory, and the slowest.
#   lit-difrl fit --config RECIPE --config deepspeed_offload --trainer.devices 1
trainer:
  strategy:
    class_path: lit_difrl.training.strategy.ZeRO
    init_args: {stage: 3, offload_optimizer: true, offload_parameters: true}
