# LiveCodeBench (Jain et al. 2024), in the window that OPDLM calls v6. Columns: question_content,
# starter_code, public_test_cases, private_test_cases, metadata. The default templates ask for
# the starter code's method where there is one, and else for a program that reads stdin.
source: livecodebench/code_generation_lite
file: test*.jsonl
where: {contest_date: {from: 2024-08, to: 2025-05}}
graders: [code]
max_new_tokens: 4096
