# AIME 2025, parts I and II. Columns: problem, answer.
source: math-ai/aime25
template: "{question}\nPlease reason step by step, and put your final answer within \\boxed{}."
graders: [math]
max_new_tokens: 8192
