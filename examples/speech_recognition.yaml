# Speech recognition: Whisper writes 16 tokens for a 30-second clip.
defaults: [steadybench, _self_]

backend:
  model: openai/whisper-tiny

scenario:
  new_tokens: 16
  generate_kwargs:
    language: en  # without it, each call first detects the language
