# OPDLM's training mix. Columns: question, ground_truth_answer, domain, tests_json.
source: divelab/opdlm_train_data
file: opdlm_train.json
keep_bad_tests: true  # its authors count about 171 such rows, and distil on them too
domains:
  math:
    template: "{question}\nPlease reason step by step, and put your final answer within \\boxed{}."
    max_new_tokens: 4096
  science:
    template: |-
      {question}
      End your reply with "Answer: X", where X is the letter of the right option.
    max_new_tokens: 1024
  code:
    template: "{question}"
    max_new_tokens: 2048
  chat:
    max_new_tokens: 2048
