# The programming problems that TraceRL trains on. Columns: question, test_input, test_output,
# test_time_limit, test_method. The default template asks for a program that reads stdin.
source: Gen-Verse/PrimeIntellect
file: train/PrimeIntellect.json
graders: [code]
max_new_tokens: 2048
