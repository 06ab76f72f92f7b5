# MMLU (Hendrycks et al. 2021). Columns: question, subject, choices, and answer as an index.
source: cais/mmlu
config: all
domain: science
template: |-
  {question}
  End your reply with "Answer: X", where X is the letter of the right option.
graders: [choice]
max_new_tokens: 2048
