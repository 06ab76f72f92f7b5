# GSM8K (Cobbe et al. 2021). Columns: question, and answer, which ends in "#### 18".
source: openai/gsm8k
config: main
template: "{question}\nPlease reason step by step, and put your final answer within \\boxed{}."
graders: [math]
max_new_tokens: 2048
