"""Converts a Marian tokenizer, which has no offsets and two SentencePiece models, to a fast tokenizer."""

from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

TARGET_BACKEND = "target_backend"  # The key of tokenizer_config.json that has the target's serialized tokenizer.
UNUSED_SCORE = -1e4  # For a token of the shared vocabulary that belongs to the other language.


def convert_marian_tokenizer(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerFast:
    source, target = (_build_backend(Path(path), tokenizer) for path in tokenizer.spm_files)
    return PreTrainedTokenizerFast(
        tokenizer_object=source,
        model_input_names=["input_ids", "attention_mask"],
        model_max_length=tokenizer.model_max_length,
        **{name: getattr(tokenizer, name) for name in ("eos_token", "pad_token", "unk_token")},
        **{name: getattr(tokenizer, name) for name in ("source_lang", "target_lang")},
        **{TARGET_BACKEND: target.to_str()},
    )


def _build_backend(path: Path, tokenizer: PreTrainedTokenizerBase) -> Tokenizer:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto = ModelProto.FromString(path.read_bytes())
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == piece.NORMAL}
    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    backend = Tokenizer(
        models.Unigram([(token, scores.get(token, UNUSED_SCORE)) for token in tokens], tokenizer.unk_token_id)
    )
    charsmap, eos = proto.normalizer_spec.precompiled_charsmap, tokenizer.eos_token
    steps = [normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")]
    backend.normalizer = normalizers.Sequence([normalizers.Precompiled(charsmap), *steps] if charsmap else steps)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    backend.post_processor = processors.TemplateProcessing(f"$A {eos}", None, [(eos, tokenizer.eos_token_id)])
    return backend
