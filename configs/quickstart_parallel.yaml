# Teaches quickstart_rl's model to reveal several tokens a round, by imitating its own correct
# responses in the rounds before it was sure of them.
seed_everything: 0
model:
  policy:
    name: runs/quickstart_rl-*/best  # the newest match
  objective:
    class_path: lit_difrl.objectives.SelfImitation
  # A token a round, so that the responses to imitate stay right while confidence is off.
  rollout: {max_new_tokens: 12, temperature: 0.0, unmasking: static}
  evaluation:
    dynamic: {max_new_tokens: 12, temperature: 0.0, unmasking: dynamic, threshold: 0.9}
  update: {sequences: 8}
  optimizer:
    class_path: torch.optim.AdamW
    init_args: {lr: 6.0e-5, weight_decay: 0.0}
  lr_schedule:
    class_path: lit_difrl.schedules.Linear
    init_args: {warmup_steps: 4}
data:
  train: [{source: lookup_strict}]
  eval:
    lookup: {source: lookup_strict}
  prompts_per_step: 16
trainer: {max_steps: 20, val_check_interval: 20}
evaluation: {monitor: eval/lookup/dynamic/tokens_per_round}
