# lit-difrl fit --config tracerl --config tracerl_value --config tracerl_process --config deepspeed_zero3
model:
  objective:
    init_args:
      process_reward:
        class_path: lit_difrl.objectives.ProcessReward
        init_args: {model: Qwen/Qwen3-4B, every: 200, votes: 3, offload: true}
