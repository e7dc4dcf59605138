"""A tiny model of each kind, saved with no tokenizer and no processor."""

import json

import torch
import transformers

LAYERS = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = LAYERS | {"vocab_size": 99, "max_position_embeddings": 160}
IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLM = TEXT | IDS | {"num_key_value_heads": 2}
VISION = LAYERS | {"image_size": 16, "patch_size": 4}
BOTH_SIDES = {"d_model": 32} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
}
SEQ2SEQ = BOTH_SIDES | IDS | {"vocab_size": 99, "decoder_start_token_id": 1}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 8], "depths": [1, 1]}
CLIP_VISION = VISION | {"model_type": "clip_vision_model"}
LLAVA = {"vision_config": CLIP_VISION, "text_config": LLM | {"model_type": "llama"}, "image_token_index": 98}
CONVOLUTIONS = {"conv_dim": [8, 8], "conv_kernel": [100, 8], "conv_stride": [100, 8], "num_conv_pos_embeddings": 16}

SETTINGS = {
    "bert": TEXT,
    "roberta": TEXT | {"max_position_embeddings": 66},
    "llama": TEXT,
    "gpt2": {"n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 99, "bos_token_id": 98, "eos_token_id": 98},
    "t5": {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "vocab_size": 99, "decoder_start_token_id": 0},
    "bart": SEQ2SEQ | {"max_position_embeddings": 48},
    "vit": VISION,
    "dinov2": VISION,
    "resnet": RESNET,
    "yolos": VISION | {"image_size": [16, 24], "num_detection_tokens": 3},
    "detr": BOTH_SIDES | {"num_queries": 3, "backbone_config": RESNET | {"model_type": "resnet"}},
    "clip": {"text_config": TEXT | IDS, "vision_config": VISION},
    "whisper": SEQ2SEQ
    | {"num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 40, "begin_suppress_tokens": None},
    "speech_to_text": SEQ2SEQ | {"input_feat_per_channel": 8, "conv_channels": 16},
    "wav2vec2": LAYERS | CONVOLUTIONS,
    "wav2vec2-bert": LAYERS | {"feature_projection_input_dim": 8, "vocab_size": 32},
    "audio-spectrogram-transformer": LAYERS | {"max_length": 32, "num_mel_bins": 16},
    "vision-encoder-decoder": IDS
    | {
        "encoder": VISION | {"model_type": "vit"},
        "decoder": TEXT | {"model_type": "bert", "is_decoder": True, "add_cross_attention": True},
        "decoder_start_token_id": 1,
    },
    "blip": {"text_config": TEXT | IDS | {"sep_token_id": 2}, "vision_config": VISION},
    "blip-2": {
        "vision_config": VISION,
        "qformer_config": TEXT,
        "text_config": LLM | {"model_type": "llama"},
        "num_query_tokens": 3,
        "image_token_index": 98,
    },
    "git": TEXT | IDS | {"vision_config": VISION},
    "llava": LLAVA,
    "llava_next": LLAVA | {"image_grid_pinpoints": [[16, 32], [32, 16]]},
    "gemma3": {
        "vision_config": VISION,
        "text_config": LLM | {"head_dim": 16},
        "mm_tokens_per_image": 4,
        "image_token_index": 98,
    },
    "paligemma": {
        "vision_config": VISION | {"projection_dim": 32},
        "text_config": LLM | {"head_dim": 16},
        "projection_dim": 32,
        "image_token_index": 98,
    },
    "idefics3": {"vision_config": VISION, "text_config": LLM, "image_token_id": 98, "pad_token_id": 0},
    "qwen2_vl": {
        "vision_config": {"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "patch_size": 2},
        "text_config": LLM
        | {"max_position_embeddings": 512, "rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
        "image_token_id": 98,
        "vision_start_token_id": 97,
        "vision_end_token_id": 96,
    },
}

# What a multilingual Whisper's generation config holds. Every token above the last of them is a timestamp.
WHISPER_PROMPT = {
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": 10, "<|de|>": 11},
    "task_to_id": {"transcribe": 12, "translate": 13},
    "no_timestamps_token_id": 14,
    "_from_model_config": False,
}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save(folder, class_name, **changes):
    model_class = getattr(transformers, class_name)
    config_class = model_class.config_class
    torch.manual_seed(0)
    model_class(config_class(**json.loads(json.dumps(SETTINGS[config_class.model_type] | changes)))).save_pretrained(
        folder
    )
    if class_name == "WhisperForConditionalGeneration":
        edit_json(folder / "generation_config.json", **WHISPER_PROMPT)
    return folder


def save_tokenizer(folder, special=("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"), words=20):
    vocabulary = [*special, *(f"w{index}" for index in range(words))]
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(vocabulary)})
    tokenizer.save_pretrained(folder)
    return folder
