# HumanEval (Chen et al. 2021), with its original tests. Columns: prompt, test, entry_point.
# The template is the default for that shape, so that a copy in another shape gets its own.
source: openai/openai_humaneval
graders: [code]
max_new_tokens: 1024
