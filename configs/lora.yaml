# An overlay for any recipe: train low-rank adapters and the mask token's embedding.
# Adapters usually want about ten times the recipe's --model.optimizer.init_args.lr.
model:
  policy:
    lora: {rank: 16, alpha: 32.0}
