# The sanitized part of MBPP (Austin et al. 2021). Columns: prompt, test_list, test_imports.
# The default template for that shape shows the first test, which names the function.
source: google-research-datasets/mbpp
config: sanitized
graders: [code]
max_new_tokens: 1024
