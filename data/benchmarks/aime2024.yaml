# AIME 2024, parts I and II. Columns: Problem, Answer.
source: Maxwell-Jia/AIME_2024
split: train  # its only split
template: "{question}\nPlease reason step by step, and put your final answer within \\boxed{}."
graders: [math]
max_new_tokens: 8192
