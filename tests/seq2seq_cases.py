"""Tiny random translators, each with its own class of tokenizer, trained on the synthetic toy corpus."""

import json

import sentencepiece
import torch
import transformers

TRANSLATOR_NAMES = ["t5", "marian", "mbart", "mbart50", "nllb"]
TASK_PREFIXES = {"translation_pt_to_en": "o a: ", "translation_en_to_pt": "the a: "}
CONTROL_TOKENS = ["<s>", "<pad>", "</s>", "<unk>"]


def train_pieces(toy, languages, path):
    """Write a SentencePiece model, and return its `(piece, score)` entries."""
    texts = [pair[language] for pair in toy.splits["train"]["translation"][:300] for language in languages]
    options = {"vocab_size": 120, "hard_vocab_limit": False, "character_coverage": 1.0, "minloglevel": 2}
    with path.open("wb") as file:
        sentences = iter([*texts, "abcdefghijklmnopqrstuvwxyz:?ãáçéêíóõú"])
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=file, **options)
    model = sentencepiece.SentencePieceProcessor(str(path))
    return [(model.id_to_piece(index), model.get_score(index)) for index in range(3, len(model))]


def build_tokenizer(name, toy, directory):
    if name == "marian":
        paths = [directory / f"{side}.spm" for side in ("source", "target")]
        pieces = [
            piece
            for language, path in zip(("pt", "en"), paths, strict=True)
            for piece, _ in train_pieces(toy, [language], path)
        ]
        tokens = dict.fromkeys(["</s>", "<unk>", *pieces, ">>eng<<", ">>deu<<", "<pad>"])
        (directory / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
        return transformers.MarianTokenizer(*map(str, [*paths, directory / "vocab.json"]), source_lang="por")
    pieces = train_pieces(toy, ["pt", "en"], directory / "pieces")
    if name == "t5":
        sentinels = [(f"<extra_id_{index}>", 0.0) for index in (1, 0)]
        return transformers.T5Tokenizer(
            [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *pieces, *sentinels], extra_ids=2
        )
    if name == "nllb":
        characters = sorted({character for piece, _ in pieces for character in piece})
        vocabulary = {token: index for index, token in enumerate([*CONTROL_TOKENS, *characters])}
        return transformers.NllbTokenizer(vocabulary, [], src_lang="por_Latn", tgt_lang="eng_Latn")
    codes = {"src_lang": "pt_XX" if name == "mbart50" else "es_XX", "tgt_lang": "en_XX"}
    tokenizer_class = transformers.MBart50Tokenizer if name == "mbart50" else transformers.MBartTokenizer
    return tokenizer_class([*((token, 0.0) for token in CONTROL_TOKENS), *pieces], **codes)


def save_translator(name, toy, directory):
    directory.mkdir(exist_ok=True)
    tokenizer = build_tokenizer(name, toy, directory)
    values = {"vocab_size": len(tokenizer), "d_model": 32, "forced_eos_token_id": None}
    values |= {role: getattr(tokenizer, role) for role in ("pad_token_id", "eos_token_id")}
    values["decoder_start_token_id"] = tokenizer.pad_token_id if name in ("t5", "marian") else tokenizer.eos_token_id
    if name == "t5":
        values |= {"d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
        values["task_specific_params"] = {task: {"prefix": prefix} for task, prefix in TASK_PREFIXES.items()}
    else:
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32, "layerdrop": 0.0}
        values |= {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in sizes.items()}
        values |= {"dropout": 0.0, "attention_dropout": 0.0, "scale_embedding": True, "init_std": 0.3}
    config = transformers.AutoConfig.for_model({"mbart50": "mbart", "nllb": "m2m_100"}.get(name, name), **values)
    torch.manual_seed(0)
    for part in (transformers.AutoModelForSeq2SeqLM.from_config(config), tokenizer):
        part.save_pretrained(directory)
    return directory
