# lit-difrl fit --config tracerl --config tracerl_code --config deepspeed_zero3
# The reward is the share of tests passed, and only groups with equal rewards are dropped.
model:
  objective:
    init_args: {accuracy_band: null}
data:
  train: [{source: primeintellect}]
  eval:
    livecodebench: {source: livecodebench}
  max_prompt_tokens: null
