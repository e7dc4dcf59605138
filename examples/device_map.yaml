# A device map that leaves the classifier's layers on disk, to be fetched in every call.
defaults:
  - steadybench
  - _self_

backend:
  model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  device_map:
    distilbert: cpu
    pre_classifier: disk
    classifier: disk
