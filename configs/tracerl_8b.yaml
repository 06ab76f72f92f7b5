# lit-difrl fit --config tracerl --config tracerl_8b --config deepspeed_zero3
model:
  policy: {name: JetLM/SDAR-8B-Chat}
