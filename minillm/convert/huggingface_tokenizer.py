"""Reading and writing the tokenizer files of a Hugging Face model, including its start (BOS) and end (EOS) tokens."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from minillm.errors import UsageError, require
from minillm.system import disk
from minillm.system.progress import log
from minillm.tokenization.foreign import (
    SPECIAL_TOKEN,
    Definition,
    ForeignTokenizer,
    byte_level_bpe,
    definition_of,
    splitters,
)
from minillm.tokenization.tokenizer import BYTES, END_OF_TEXT, TRAITS, Tokenizer, spell

ROLES = "bos_token", "eos_token", "unk_token", "sep_token", "pad_token"  # new ids are assigned in this order
LLAMA_3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class Files(NamedTuple):
    """Finds a model's files by name, in a folder or on the Hugging Face Hub."""

    source: str
    find: Callable[[str], Path | None]

    def json(self, name: str) -> dict[str, Any]:
        file = self.find(name)
        try:
            return dict(json.loads(file.read_bytes())) if file else {}
        except (ValueError, TypeError) as error:
            raise UsageError(f"{file} is not a valid JSON object ({error}). Download or save it again.") from None


def merges_of(definition: Definition) -> list[str]:
    return [pair if isinstance(pair, str) else " ".join(pair) for pair in definition["model"]["merges"]]


def _read_settings(files: Files) -> dict[str, Any]:
    """Read the tokenizer's settings in the same way as transformers 5."""
    settings = files.json("tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # the format of older transformers releases
        added = {id: content for content, id in files.json("added_tokens.json").items()}
        settings |= files.json("special_tokens_map.json") | {"added_tokens_decoder": added}
    if files.find("tokenizer.json"):  # its post-processor decides which tokens are added to a text
        settings |= {"add_bos_token": None, "add_eos_token": None}
    return settings


def _add_named_tokens(definition: Definition, settings: dict[str, Any]) -> None:
    """Add each token that the settings name, so that it is never split, even if tokenizer.json does not list it."""
    named = [token for _, token in sorted(settings["added_tokens_decoder"].items(), key=lambda item: int(item[0]))]
    named += [settings.get(role) for role in ROLES] + [x for name, x in settings.items() if name.endswith("_token")]
    more = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    ids, added = _ids(definition), definition.setdefault("added_tokens", [])
    listed = {token["content"] for token in added}
    for token in [*named, *(more.values() if isinstance(more, dict) else more)]:
        if isinstance(content := _content(token), str) and content and content not in listed:
            options = {name: token.get(name, x) if isinstance(token, dict) else x for name, x in SPECIAL_TOKEN.items()}
            added.append({"id": ids.setdefault(content, len(ids)), "content": content, **options})
            listed.add(content)


def _read_definition(files: Files) -> Definition:
    if definition := files.json("tokenizer.json"):
        return definition
    if (vocabulary := files.json("vocab.json")) and (file := files.find("merges.txt")):
        merges = [line for line in file.read_text("utf-8").splitlines() if line and not line.startswith("#version")]
        return byte_level_bpe(vocabulary, merges)
    raise UsageError(f"{files.source} has no tokenizer. Add tokenizer.json, or vocab.json and merges.txt.")


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _ids(definition: Definition) -> dict[str, int]:
    vocabulary = definition["model"]["vocab"]
    ids = vocabulary if isinstance(vocabulary, dict) else {piece: id for id, (piece, _) in enumerate(vocabulary)}
    return ids | {token["content"]: token["id"] for token in definition.get("added_tokens", [])}


def read_tokenizer(files: Files, vocab_size: int | None) -> Tokenizer:
    """Read the tokenizer of a model with `vocab_size` embeddings. Pass None for a model that is not trained yet."""
    try:
        return _read_tokenizer(files, vocab_size)
    except (UsageError, OSError):
        raise
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise UsageError(f"{files.source}: its tokenizer cannot be read ({error!r}). Download it again.") from None


def _read_tokenizer(files: Files, vocab_size: int | None) -> Tokenizer:
    source, settings = files.source, _read_settings(files)
    definition = _read_definition(files)
    if vocab_size is None and not settings.get("eos_token"):
        settings["eos_token"] = END_OF_TEXT  # this token is added if the vocabulary lacks it
    _add_named_tokens(definition, settings)
    if settings.get("add_prefix_space") is not None and "add_prefix_space" in splitters(definition)[-1]:
        splitters(definition)[-1]["add_prefix_space"] = settings["add_prefix_space"]
    added = definition["added_tokens"]
    if vocab_size and (unknown := [token["content"] for token in added if token["id"] >= vocab_size]):
        log.info(f"{source} has no embeddings for the added tokens {unknown[:3]}, so they are encoded as plain text.")
        definition["added_tokens"] = [token for token in added if token["id"] < vocab_size]
    ids = _ids(definition)

    def candidates(*values: Any) -> list[int]:
        """Return the valid ids of the first value that has any.

        Ids need checking, because a config often keeps GPT-2's id 50256 even though its vocabulary is smaller.
        """
        lists = (value if isinstance(value, list) else [value] for value in values)
        return next((found for x in lists if (found := [i for i in x if type(i) is int and 0 <= i < len(ids)])), [])

    generation, config = files.json("generation_config.json"), files.json("config.json")
    bos, eos = (ids.get(_content(settings.get(name))) for name in ("bos_token", "eos_token"))
    ends = candidates(generation.get("eos_token_id"), config.get("eos_token_id"), eos, ids.get(END_OF_TEXT))
    require(ends, f"{source} has no end (EOS) token. Set eos_token_id in its config.json.")
    before, after = _template(definition)
    traits = {name: settings.get(f"minillm_{name}", getattr(Tokenizer, name)) for name in TRAITS}  # saved by our export
    simple = len(before) < 2 and (traits["separator"] or not (after or settings.get("add_eos_token")))
    require(
        simple,
        f"{source}: minillm supports adding only one start token to a text, and no end token (add_eos_token).",
    )
    starts_prompts = bool(before or settings.get("add_bos_token"))
    start = candidates(before, bos if starts_prompts else None, config.get("bos_token_id"), bos, ends)[0]

    starts_prompts &= not traits["samples"]  # in that case, the start token is added because of this trait
    ours = not starts_prompts and {start, *ends} == {ids.get(END_OF_TEXT)} and _is_gpt2_style(definition)
    tokenizer = Tokenizer.from_vocabulary(ids) if ours else ForeignTokenizer(definition, start, ends, starts_prompts)
    tokenizer.roles = {role: content for role in ROLES if (content := _content(settings.get(role))) in ids}
    vars(tokenizer).update(traits, chat_template=_read_chat_template(files, settings))
    return tokenizer


def _read_chat_template(files: Files, settings: dict[str, Any]) -> str | None:
    if file := files.find("chat_template.jinja"):
        return file.read_text("utf-8")
    template = settings.get("chat_template")
    return {x["name"]: x["template"] for x in template}.get("default") if isinstance(template, list) else template


def _template(definition: Definition) -> tuple[list[int], list[int]]:
    """Return the tokens that the post-processor adds before and after a text. A one-word vocabulary reveals them."""
    model = {"type": "WordLevel", "vocab": {"a": 0}, "unk_token": "a"}
    probe = {"model": model, "post_processor": definition.get("post_processor")}
    encoding = tokenizers.Tokenizer.from_str(json.dumps(probe)).encode("a")
    word = encoding.special_tokens_mask.index(0)
    return encoding.ids[:word], encoding.ids[word + 1 :]


def word_splitting(definition: Definition) -> str | None:
    """Return llama.cpp's name for the pre-tokenizer of a plain byte-level BPE, or None for any other tokenizer."""
    model, (*first, last) = definition["model"], splitters(definition)
    changes = [model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")]
    changes += [x.get(flag) for x in definition.get("added_tokens", []) for flag in ("lstrip", "rstrip", "single_word")]
    if (
        any(changes)
        or definition.get("normalizer") not in (None, {"type": "NFC"})
        or "merges" not in model
        or last.get("type") != "ByteLevel"
        or last.get("add_prefix_space")
    ):
        return None
    if not last.get("use_regex", True):
        return "llama-bpe" if [step.get("pattern") for step in first] == [{"Regex": LLAMA_3_WORDS}] else None
    return "gpt-2" if not first else "smollm" if first == [{"type": "Digits", "individual_digits": True}] else None


def _is_gpt2_style(definition: Definition) -> bool:
    """Return whether this is a GPT-2-style tokenizer, which tiktoken can run.

    tiktoken has no list of merges, and merges in the order of the token ids. So the two orders must be the same.
    """
    vocabulary = _ids(definition)
    by_id = [x for x in sorted(vocabulary, key=vocabulary.__getitem__) if len(x) > 1 and x != END_OF_TEXT]
    return (
        word_splitting(definition) == "gpt-2"
        and not definition.get("normalizer")
        and all(token["content"] == END_OF_TEXT for token in definition.get("added_tokens", []))
        and all(spell(byte) in vocabulary for byte in BYTES)
        and [pair.replace(" ", "") for pair in merges_of(definition)] == by_id
    )


def write_tokenizer(tokenizer: Tokenizer, context: int, folder: Path) -> None:
    library = tokenizers.Tokenizer.from_str(json.dumps(definition_of(tokenizer)))
    start, end = map(library.id_to_token, (tokenizer.start, tokenizer.end_of_text))
    if tokenizer.starts_prompts or tokenizer.separator:
        template = [start] * tokenizer.starts_prompts + ["$A"] + [end] * tokenizer.separator
        special = list({start: tokenizer.start, end: tokenizer.end_of_text}.items())
        library.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=special)
    disk.write_json(folder / "tokenizer.json", json.loads(library.to_str()))
    # Name only added tokens here. Any other token would become an added token, and change how text is tokenized.
    added = [token.content for token in library.get_added_tokens_decoder().values()]
    settings: dict[str, Any] = {
        role: content for role, content in [("bos_token", start), ("eos_token", end)] if content in added
    }
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": ["input_ids", "attention_mask"]}
    settings |= {f"minillm_{name}": x for name, x in tokenizer.traits.items() if x}
    if tokenizer.samples:
        settings["add_bos_token"] = True
    if not (isinstance(tokenizer, ForeignTokenizer) or tokenizer.separator):
        disk.write_json(folder / "vocab.json", tokenizer.vocabulary)
        merges = merges_of(definition_of(tokenizer))
        (folder / "merges.txt").write_bytes("\n".join(["#version: 0.2", *merges, ""]).encode())
        settings["tokenizer_class"] = "GPT2Tokenizer"
    if tokenizer.chat_template:
        (folder / "chat_template.jinja").write_bytes(tokenizer.chat_template.encode())
    disk.write_json(folder / "tokenizer_config.json", {**settings, **tokenizer.roles, "model_max_length": context})
