# MATH (Hendrycks et al. 2021). Columns: problem, level, type, and solution, whose last box is
# the answer. For the harder levels alone, add `where: {level: [3, 4, 5]}`.
source: DigitalLearningGmbH/MATH-lighteval
template: "{question}\nPlease reason step by step, and put your final answer within \\boxed{}."
graders: [math]
max_new_tokens: 4096
