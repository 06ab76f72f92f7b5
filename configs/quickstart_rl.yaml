# Teaches the quick start's model to give the asked fact and nothing else, by policy gradient.
seed_everything: 0
model:
  policy:
    name: runs/quickstart-*/best  # the newest match
  objective:
    class_path: lit_difrl.objectives.PolicyGradient
    init_args: {truncated: keep}  # this grader has its own rule for a response that runs on
  samples_per_prompt: 6
  rollout: {max_new_tokens: 12, temperature: 1.0, unmasking: dynamic, threshold: 0.9}
  evaluation:
    greedy: {max_new_tokens: 12, temperature: 0.0, unmasking: static}
  update: {sequences: 12}
  optimizer:
    class_path: torch.optim.AdamW
    init_args: {lr: 4.0e-5, weight_decay: 0.0}
  lr_schedule:
    class_path: lit_difrl.schedules.Linear
    init_args: {warmup_steps: 2, floor: 0.25}
data:
  train: [{source: lookup_strict}]
  eval:
    lookup: {source: lookup_strict}
  prompts_per_step: 6
trainer: {max_steps: 20, val_check_interval: 20}
