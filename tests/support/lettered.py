"""A tiny Llama whose tokens are single letters."""

import transformers
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE

from support import models


def with_tokenizer(folder, letters):
    vocabulary = {token: index for index, token in enumerate(["<unk>", "<s>", "</s>", *letters])}
    inner = Tokenizer(BPE(vocabulary, [], unk_token="<unk>"))
    inner.decoder = decoders.Fuse()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special).save_pretrained(folder)
    return models.save_llama(folder, vocab_size=len(vocabulary))
