# The MATH problems of levels 3 to 5 that TraceRL, and OPDLM's maths recipes, train on.
# Columns: question, ground_truth_answer. The recipe sets the length.
source: Gen-Verse/MATH_train
file: train/MATH_train.json
template: "{question}\nPlease reason step by step, and put your final answer within \\boxed{}."
graders: [math]
