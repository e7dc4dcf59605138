# A padded batch: four rows of differing length, with half of all positions padding.
defaults: [steadybench, _self_]

backend:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english

scenario:
  input_shapes:
    batch_size: 4
    sequence_length: 64
    padding: 0.5
