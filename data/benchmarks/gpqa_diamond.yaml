# GPQA-Diamond (Rein et al. 2023). It is gated: accept its terms on the Hub, then `hf auth login`.
source: Idavidrein/gpqa
config: gpqa_diamond
split: train  # its only split
columns:
  choices: [Correct Answer, Incorrect Answer 1, Incorrect Answer 2, Incorrect Answer 3]
  answer: Correct Answer
shuffle_choices: true
domain: science
template: |-
  {question}
  End your reply with "Answer: X", where X is the letter of the right option.
graders: [choice]
max_new_tokens: 4096
