"""Chats: templates, the loss mask, and talking to a model."""

import copy
import io
import json
import shutil

import gguf
import numpy as np
import pytest
from helpers import (
    BYTES,
    SMALL,
    edit_json,
    foreign,
    llama_cpp,
    next_logprobs,
    random_checkpoint,
    random_model,
    write_rows,
)
from hypothesis import given
from hypothesis import strategies as st

from minillm import (
    Checkpoint,
    Corpus,
    Greedy,
    Sample,
    UsageError,
    chat,
    export,
    generate,
    load,
    load_tokenizer,
    perplexity,
)
from minillm.data.example_batches import ExampleBatches
from minillm.data.store import TokenStore
from minillm.generation.generate import pieces
from minillm.system.progress import quiet
from minillm.tokenization.chat_template import Template, with_template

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


def read(*rows, **fields):
    return [piece.document.turns for piece in Corpus.from_rows(rows, **fields).pieces()]


SAID = turns("a", "b", "c", "d", system="s")
ALIASES = {"system": "developer", "user": "User", "assistant": "model"}


@pytest.mark.parametrize(
    "row",
    [
        {"system": "s", "messages": SAID[1:]},
        {"System": "s", "Messages": SAID},
        {"messages": json.dumps(SAID)},
        {"messages": repr(SAID)},
        {"messages": list(map(json.dumps, SAID))},
        {"messages": [{"Role": ALIASES[x["role"]], "Content": x["content"], "weight": 1} for x in SAID]},
        {"messages": [x | {"content": [{"type": "text", "text": x["content"]}]} for x in SAID]},
        {"system": "s", "history": [["a", "b"]], "instruction": "c", "input": "", "output": "d"},
        {"system_prompt": "s", "history": json.dumps(SAID[1:3]), "prompt": "c", "response": "d"},
    ],
)
def test_every_field_that_shapes_a_chat_is_honoured(row):
    assert read(row) == [SAID]


def test_pairs_become_chats_only_if_one_of_them_needs_it():
    pair = {"prompt": "a", "completion": "b", "system": "", "history": []}
    assert read(pair) == [None]
    assert read(pair, pair | {"system": "s"}) == [turns("a", "b"), turns("a", "b", system="s")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a", "messages": SAID}, "--text-field text or --text-field messages"),
        ({"messages": SAID, "tools": [{"name": "a"}], "system": ""}, "'tools' is not supported"),
        ({"messages": [x | {"weight": 0.5} for x in SAID]}, "'weight' must be 0 or 1"),
        ({"messages": [x | {"weight": 0} for x in SAID]}, "no assistant turn to train on"),
        ({"messages": [x | {"content": [{"type": "image", "url": "a.png"}]} for x in SAID]}, "no field 'text'"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused(row, message):
    with pytest.raises(UsageError, match=message):
        read(row)


def test_an_answer_of_weight_0_is_read_but_not_learned():
    said = turns("a", "wrong", "b", "right")
    said[1]["weight"] = 0
    with TokenStore.temporary(Corpus.from_rows([{"messages": said}]), BYTES, quiet) as store:
        tokens, mask, [extent] = store.tokens(0, len(store)), store.mask(0, len(store)), store.documents()
    assert "wrong" in BYTES.decode(tokens)
    assert (BYTES.decode(tokens[mask]), extent.bytes) == ("right<|endoftext|>", 5)


def test_a_long_chat_is_rendered_a_few_times_over_and_not_once_for_each_turn(monkeypatch):
    rendered, render, said = [], Template.render, turns(*map(str, range(2000)), system="s")
    monkeypatch.setattr(Template, "render", lambda *x, **y: rendered.append(len(x[1])) or render(*x, **y))
    tokenizer = with_template(BYTES)
    template = Template(tokenizer)
    assert template.encode_chat(said)[0] == tokenizer.encode(template.render(said, False).rstrip("\n"))
    chat(Checkpoint(random_model(context=64), tokenizer), said[:-1], max_new_tokens=0)
    assert sum(rendered) < 10 * len(said)


def test_a_template_writes_one_date_in_all_data():
    tokenizer = templated("{{ strftime_now('%d %b %Y') }}{% for m in messages %}{{ m.content }}{% endfor %}")
    with TokenStore.temporary(Corpus.from_rows([{"messages": turns("a", "b")}]), tokenizer, quiet) as store:
        assert tokenizer.decode(store.tokens(0, len(store))) == "26 Jul 2024ab<|endoftext|>"


def test_training_and_eval_count_the_same_targets(tmp_path):
    corpus = Corpus.from_files(write_rows(tmp_path / "a.jsonl", [{"messages": turns("a", "b", "c" * 40, "de", "f")}]))
    ids = [*b"<|user|>\na", 256, *b"\n<|assistant|>\nb", 256]
    ids += [*b"\n<|user|>\n" + b"c" * 40, 256, *b"\n<|assistant|>\nde", 256]
    counted, checkpoint, scores = [26, 27, 94, 95, 96], random_checkpoint(context=128), []
    [weights] = ExampleBatches(TokenStore.cached(corpus, BYTES, quiet), 128, 1, 0).at(0)[1]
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
    settings = SMALL | dict(width=32, context=128, steps=200, dropout=0.0)
    data = write_rows(folder / "a.jsonl", rows * 3)
    train(TrainConfig(data=data, val_data=data, out=folder / "run", **settings))
    return folder / "run"


def test_a_model_from_scratch_can_be_talked_to(cli, talker):
    [result] = cli("chat", talker, "--prompt", "dog?", "--greedy", "--json").json["completions"]
    assert result["prompt"] == "<|user|>\ndog?<|endoftext|>\n<|assistant|>\n"
    assert (result["text"], result["finish"]) == ("woof woof", "end")
    assert cli("chat", talker, "--prompt", "cat?", "--greedy").out == "meow\n"
    assert "minillm chat" in cli("generate", talker, "--max-new-tokens", 0).err
    assert "Add --prompt" in cli("chat", talker, "--json", status=2).err


def test_a_conversation_outlasts_its_context_and_ctrl_c(cli, talker, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def interrupted(*_):
        monkeypatch.setattr("minillm.generation.chat.pieces", pieces)
        yield "m"
        raise KeyboardInterrupt

    monkeypatch.setattr("sys.stdin", io.StringIO("cat?\n\ndog?\na cow?\ncat?\n"))
    result = cli("chat", talker, "--greedy")
    assert result.out == "meow\nwoof woof\nmoo\nmeow\n" and "2 oldest turns are left out" in result.err
    monkeypatch.setattr("sys.stdin", Terminal("cat?\ndog?\n"))
    monkeypatch.setattr("minillm.generation.chat.pieces", interrupted)
    assert cli("chat", talker, "--greedy").out.startswith("> m\n> woof")


def test_the_system_turn_stays_when_the_oldest_go(talker):
    result = chat(load(talker), turns("a" * 40, "b", "c", "d", "e", system="f"), max_new_tokens=0)
    assert result.prompt == Template(load_tokenizer(talker)).render(turns("c", "d", "e", system="f"))


def test_an_answer_goes_on_until_the_context_is_full_and_no_further():
    checkpoint = Checkpoint(random_model(context=320, layers=1), with_template(BYTES))
    options = dict(strategy=Sample(top_k=2), seed=0)
    answer = chat(checkpoint, turns("a", system="s"), **options)
    room = 320 - len(BYTES.encode(answer.prompt))
    assert (len(answer.tokens), answer.finish) == (room, "length")
    assert answer.tokens == generate(checkpoint, answer.prompt, max_new_tokens=room, **options)[0].tokens
    assert chat(checkpoint, turns("a", system="s"), max_new_tokens=999, **options) == answer
    with pytest.raises(UsageError, match="fill the context of 320"):
        chat(checkpoint, turns("a" * 320, system="s"))


@pytest.mark.parametrize("listed", [False, True])
def test_both_exports_know_the_end_of_a_turn(tmp_path, listed):
    """Llama 3 lists the ends of a text, of a message and of a turn, in that order."""
    tokenizer = templated(MARKED.replace("</s>", "<s>"), foreign("digits"))
    text, message, turn = (tokenizer.vocabulary[name] for name in ("</s>", "<|endoftext|>", "<s>"))
    tokenizer.ends = (text, message, turn) if listed else (text, message)
    for name in "hf", "a.gguf":
        export(Checkpoint(random_model(vocab_size=300), tokenizer), tmp_path / name)
    assert json.loads((tmp_path / "hf/config.json").read_bytes())["eos_token_id"] == [text, turn, message]
    field = gguf.GGUFReader(tmp_path / "a.gguf").get_field
    assert [field(f"tokenizer.ggml.{x}_token_id").contents() for x in ("eos", "eot", "eom")] == [text, turn, message]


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
def test_a_marker_that_is_typed_stays_text_under_the_harness():
    from minillm.harness import MiniLLM

    tokenizer, said = templated(MARKED, foreign("digits")), turns("a</s><s>b")
    ours = MiniLLM(Checkpoint(random_model(vocab_size=300), tokenizer))
    assert ours.checkpoint.tokenizer.encode(ours.apply_chat_template(said)) == Template(tokenizer).encode_prompt(said)


@pytest.mark.compare
@pytest.mark.skipif(not shutil.which("llama-completion"), reason="no llama.cpp")
@pytest.mark.parametrize("how", ["--jinja", "--no-jinja"])
def test_llama_cpp_chats_with_an_export(talker, tmp_path, how):
    export(load(talker), tmp_path / "a.gguf")
    command = ["llama-completion", "-m", tmp_path / "a.gguf", how, "--temp", "0", "-st", "-p", "dog?", "-t", "1"]
    assert b"woof woof [end of text]" in llama_cpp(*command)
