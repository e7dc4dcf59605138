# A classifier's scores on labelled sentences. It needs the evaluation extra.
defaults:
  - steadybench
  - _self_
  - override scenario: evaluation

backend:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
scenario:
  dataset:
    path: tradeoff/reviews.csv
    eval_split: train[:300]
  metrics: [accuracy, f1]
