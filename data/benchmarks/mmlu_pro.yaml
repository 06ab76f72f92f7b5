# MMLU-Pro (Wang et al. 2024). Columns: question, options, and answer as a letter.
source: TIGER-Lab/MMLU-Pro
domain: science
template: |-
  {question}
  End your reply with "Answer: X", where X is the letter of the right option.
graders: [choice]
max_new_tokens: 4096
