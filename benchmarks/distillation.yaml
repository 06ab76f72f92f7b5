# The method of `opdlm`, sized for under an hour of one core. The settings are not tuned.
seed_everything: 0
model:
  policy: {name: HuggingFaceTB/SmolLM2-135M-Instruct, block_size: 4, shift: false}
  objective:
    class_path: lit_difrl.objectives.Distill
    init_args: {states: one, score_stop_token: false}
  rollout: {max_new_tokens: 96, temperature: 1.0, unmasking: dynamic, threshold: 0.9}
  update: {sequences: 4}
  optimizer:
    class_path: torch.optim.AdamW
    init_args: {lr: 5.0e-5, weight_decay: 0.0, fused: true}
  lr_schedule:
    class_path: lit_difrl.schedules.Cosine
    init_args: {warmup_steps: 2, floor: 0.1}
data:
  train: [{source: everyday}]
  prompts_per_step: 16
schedules:
  length: {start: 16, end: 96, curve: cos, ramp_steps: 30}
trainer: {max_steps: 50}
