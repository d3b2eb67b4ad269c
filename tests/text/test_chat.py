"""Chats: templates, the loss mask, and talking to a model."""

import copy
import io
import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest
from helpers import BYTES, SMALL, edit_json, foreign, next_logprobs, random_checkpoint, random_model, write_rows
from hypothesis import given
from hypothesis import strategies as st

from minillm import Checkpoint, Corpus, Greedy, UsageError, chat, export, load, load_tokenizer, perplexity
from minillm.decoding.decoder import Decoder
from minillm.system.progress import quiet
from minillm.text.batches import Batches
from minillm.text.chat import Template, with_template
from minillm.text.store import TokenStore

MARKED = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content | trim }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
ANSWERS = {"cat?": "meow", "dog?": "woof woof", "a cow?": "moo"}


def turns(*contents, system=None):
    said = [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]
    return [{"role": "system", "content": system}] * bool(system) + said


def templated(source, tokenizer=BYTES):
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = source
    return tokenizer


@pytest.mark.parametrize("name", ["digits", "llama 2", "llama 3"])
@given(
    st.lists(
        st.lists(st.sampled_from(["<s>", "</s>", "<|endoftext|>", "<", "the"])).map("".join), min_size=4, max_size=4
    )
)
def test_only_answers_and_their_ends_count_and_typed_markers_stay_text(name, contents):
    template = Template(tokenizer := templated(MARKED, foreign(name)))
    tokens, mask = template.encode_chat(turns(*contents, system="Be kind."))
    assert tokens.count(tokenizer.start) == tokens.count(tokenizer.end_of_text) == 5
    assert tokenizer.decode(np.array(tokens)[mask]) == f"{contents[1]}</s>{contents[3]}</s>"
    prompt = template.encode_prompt(turns(*contents[:3], system="Be kind."))
    assert tokens[: len(prompt)] == prompt and mask[len(prompt) - 1 : len(prompt) + 1] == [False, True]


def test_an_answer_gets_an_end_even_if_the_template_writes_none():
    template = Template(templated("{% for m in messages %}{{ m.content }}{{ '?' if m.role == 'user' }}{% endfor %}"))
    assert template.encode_chat(turns("a", "b")) == ([*b"a?b", 256], [False, False, True, True])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "no chat template"),
        ("{% if %}", "template failed"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages | length }}{% for m in messages %}{{ m.content }}{% endfor %}", "rewrites earlier turns"),
    ],
)
def test_a_template_that_fails_gets_a_short_error(source, message):
    with pytest.raises(UsageError, match=message):
        Template(templated(source)).encode_chat(turns("a", "b", "c", "d"))


def test_every_layout_of_a_chat_reads_alike(tmp_path):
    said = turns("a", "b", "c", "d")
    shared = [{"from": {"user": "human", "assistant": "gpt"}[x["role"]], "value": x["content"]} for x in said]
    rows = [{"messages": said, "prompt": "a"}, {"conversation": said}, {"conversations": shared}]
    rows.append({"prompt": said[:3], "completion": said[3:]})
    (tmp_path / "a.json").write_text(json.dumps(rows))
    assert [piece.document.turns for piece in Corpus.from_files(tmp_path).pieces()] == [said] * 4


def test_training_and_eval_count_the_same_targets(tmp_path):
    corpus = Corpus.from_files(write_rows(tmp_path / "a.jsonl", [{"messages": turns("a", "b", "c" * 40, "de", "f")}]))
    ids = [*b"user\na", 256, *b"assistant\nb", 256, *b"user\n" + b"c" * 40, 256, *b"assistant\nde", 256]
    counted, checkpoint, scores = [17, 18, 75, 76, 77], random_checkpoint(context=128), []
    [weights] = Batches(TokenStore.cached(corpus, BYTES, quiet), 128, 1, 0).at(0)[1]
    assert (np.flatnonzero(weights) + 1).tolist() == counted
    result = perplexity(checkpoint, corpus)
    expected = -np.mean([next_logprobs(checkpoint.model, ids[:n])[ids[n]] for n in counted])
    assert (result.tokens, result.bytes, result.loss) == (5, 3, pytest.approx(expected, abs=1e-5))
    perplexity(checkpoint, corpus, window=16, on_token=scores.append)  # some windows hold no answer
    assert [score.token for score in scores] == [ids[n] for n in counted]


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """A model from scratch that has learned three answers, at any place in a short chat."""
    from minillm import TrainConfig, train

    folder = tmp_path_factory.mktemp("talker")
    rows = [{"messages": turns(*first, *second)} for first in ANSWERS.items() for second in ANSWERS.items()]
    settings = SMALL | dict(width=32, context=96, steps=200, dropout=0.0)
    train(TrainConfig(data=write_rows(folder / "a.jsonl", rows * 3), out=folder / "run", **settings))
    return folder / "run"


def test_a_model_from_scratch_can_be_talked_to(cli, talker):
    [result] = cli("chat", talker, "--prompt", "dog?", "--greedy", "--json").json["completions"]
    assert result["prompt"] == "user\ndog?<|endoftext|>assistant\n"
    assert (result["text"], result["finish"]) == ("woof woof", "end")
    assert cli("chat", talker, "--prompt", "cat?", "--greedy").out == "meow\n"
    assert "minillm chat" in cli("generate", talker, "--max-new-tokens", 0).err
    assert "Add --prompt" in cli("chat", talker, "--json", status=2).err


def test_a_conversation_outlasts_its_context_and_ctrl_c(cli, talker, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def interrupted(decoder):
        monkeypatch.setattr(Decoder, "pieces", pieces)
        yield "m"
        raise KeyboardInterrupt

    monkeypatch.setattr("sys.stdin", io.StringIO("cat?\n\ndog?\na cow?\ncat?\n"))
    result, pieces = cli("chat", talker, "--greedy"), Decoder.pieces
    assert result.out == "meow\nwoof woof\nmoo\nmeow\n" and "2 oldest turns are left out" in result.err
    monkeypatch.setattr("sys.stdin", Terminal("cat?\ndog?\n"))
    monkeypatch.setattr(Decoder, "pieces", interrupted)
    assert cli("chat", talker, "--greedy").out.startswith("> m\n> woof")


def test_the_system_turn_stays_when_the_oldest_go(talker):
    result = chat(load(talker), turns("a" * 40, "b", "c", "d", "e", system="f"), max_new_tokens=0)
    assert result.prompt == Template(load_tokenizer(talker)).render(turns("c", "d", "e", system="f"))


def test_an_answer_stops_at_the_templates_own_end_of_a_turn():
    tokenizer = templated(MARKED.replace("</s>", "<s>"), foreign("digits"))
    model = copy.deepcopy(random_model(vocab_size=300, layers=1, untied=True, context=64))
    model.lm_head.weight = model.lm_head.weight.at[:].set(0).at[tokenizer.start].set(model.ln_f.bias * 99)
    model.ln_f.weight = model.ln_f.weight * 0
    assert chat(Checkpoint(model, tokenizer), turns("a"), strategy=Greedy()).finish == "end"


def test_the_template_goes_into_both_exports_and_is_read_from_either_file(talker, tmp_path):
    template = load_tokenizer(talker).chat_template
    for name in "hf", "a.gguf":
        export(load(talker), tmp_path / name)
    assert gguf.GGUFReader(tmp_path / "a.gguf").get_field("tokenizer.chat_template").contents() == template
    assert load_tokenizer(tmp_path / "hf").chat_template == template
    (tmp_path / "hf/chat_template.jinja").unlink()
    for stored in "b", [{"name": "tools", "template": "a"}, {"name": "default", "template": "b"}]:
        edit_json(tmp_path / "hf/tokenizer_config.json", chat_template=stored)
        assert load_tokenizer(tmp_path / "hf").chat_template == "b"


BUSY = """{{ bos_token }}
{% for m in messages %}
    {% if m.role == 'system' %}{{ m | tojson }}{% continue %}{% endif %}
    {% if tools is not none %}tools{% endif %}
    {%- generation %}{{ m['content'].strip() + eos_token }}{% endgeneration %}
{% endfor %}{{ strftime_now('%Y') | length }}{{ sep_token }}{{ add_generation_prompt }}
"""


@pytest.mark.compare
@pytest.mark.parametrize("source", [MARKED, BUSY, None], ids=["marked", "busy", "ours"])
@pytest.mark.parametrize("name", ["bytes", "llama 3"])
def test_the_text_is_that_of_transformers_and_of_the_harness(tmp_path, source, name):
    from lm_eval.models.huggingface import HFLM

    from minillm.harness import MiniLLM

    tokenizer = with_template(templated(source, BYTES if name == "bytes" else foreign(name)))
    export(Checkpoint(random_model(vocab_size=tokenizer.vocab_size), tokenizer), tmp_path)
    ours, theirs, said = MiniLLM(tmp_path), HFLM(str(tmp_path), device="cpu"), turns("é <b>", " b ", "c", system="<é>")
    assert ours.apply_chat_template(said) == theirs.apply_chat_template(said)
    for opened in said[:3], turns("a", "The answer is"):
        assert ours.apply_chat_template(opened, False) == theirs.apply_chat_template(opened, False)
    expected = theirs.tokenizer.apply_chat_template(said, add_generation_prompt=True)["input_ids"]
    assert Template(ours.checkpoint.tokenizer).encode_prompt(said) == expected


@pytest.mark.compare
@pytest.mark.skipif(not shutil.which("llama-completion"), reason="no llama.cpp")
def test_llama_cpp_chats_with_an_export(talker, tmp_path):
    export(load(talker), tmp_path / "a.gguf")
    command = ["llama-completion", "-m", tmp_path / "a.gguf", "--jinja", "--temp", "0", "-st", "-p", "dog?", "-t", "1"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=60)
    assert b"woof woof [end of text]" in done.stdout
