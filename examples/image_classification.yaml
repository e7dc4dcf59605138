# Image classification: a batch of two, at a size other than the model's usual 224 pixels.
defaults: [steadybench, _self_]

backend:
  model: microsoft/resnet-50

scenario:
  input_shapes:
    batch_size: 2
    height: 160
    width: 160
