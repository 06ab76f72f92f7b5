# lit-difrl fit --config opdlm --config opdlm_math --config opdlm_thinking
model:
  rollout: {max_new_tokens: 8000}
  evaluation:
    greedy: {max_new_tokens: 8000, temperature: 0.0, unmasking: static}
data:
  train: [{source: math_tracerl, chat_options: {enable_thinking: true}}]
  eval:
    gsm8k: {source: gsm8k, max_new_tokens: 8000, chat_options: {enable_thinking: true}}
    math500: {source: math500, max_new_tokens: 8000, chat_options: {enable_thinking: true}}
schedules:
  length: {start: 100, end: 8000, curve: cos, ramp_steps: 200}
