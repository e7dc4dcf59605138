# Text to text: T5 reads 64 tokens and writes 16, with beam search.
defaults: [steadybench, _self_]

backend:
  model: google-t5/t5-small
  task: translation

scenario:
  new_tokens: 16
  input_shapes:
    sequence_length: 64
  generate_kwargs:
    num_beams: 2
