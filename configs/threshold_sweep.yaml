# Accuracy against speed: the recipe's first decoding, and again with dynamic unmasking at each
# threshold.
#   lit-difrl validate --config RECIPE --config threshold_sweep --model.policy.name RUN/best
evaluation:
  thresholds: [0.95, 0.9, 0.8, 0.7, 0.6, 0.5, 0.3]
