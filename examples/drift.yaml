# How far bfloat16 moves a language model's predictions, beside what it does to time and memory.
backend:
  model: distilbert/distilgpt2
  torch_dtype: bfloat16
scenario:
  drift: true
