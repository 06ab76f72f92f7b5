# Makes an autoregressive model faster, with the same answers: it trains a drafter on the model's
# own responses. Any model.policy.name will do. With your own prompts in data.train, the drafter
# fits your traffic. This is sized for a few minutes on two cores; longer runs draft better.
seed_everything: 0
model:
  policy:
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    drafter: {tokens: 2, noise: mask, rank: 16, alpha: 32.0}
  objective:
    class_path: lit_difrl.objectives.Draft
    init_args: {anchors: 1.0, decay: 0.25}
  rollout: {max_new_tokens: 96, temperature: 0.0}
  evaluation:
    greedy: {max_new_tokens: 64, temperature: 0.0, draft: model, draft_rows: 6}
  update: {sequences: 1}
  optimizer:
    class_path: torch.optim.AdamW
    init_args: {lr: 1.0e-3, weight_decay: 0.0, fused: true}
  lr_schedule:
    class_path: lit_difrl.schedules.Linear
    init_args: {warmup_steps: 0}
data:
  train: [{source: everyday}]
  eval:
    everyday: {source: everyday, limit: 16}
  prompts_per_step: 32
trainer: {max_steps: 8, val_check_interval: 8}
