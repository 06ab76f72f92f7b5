# The 500 MATH problems that Lightman et al. (2023) held out. Columns: problem, answer.
source: HuggingFaceH4/MATH-500
template: "{question}\nPlease reason step by step, and put your final answer within \\boxed{}."
graders: [math]
max_new_tokens: 4096
