# lit-difrl fit --config opdlm --config opdlm_1.7b
model:
  policy: {name: Qwen/Qwen3-1.7B}
