"""Equivalent workloads for minillm and for each baseline engine.

Each workload function does its setup, and returns a callable to be timed. The callable returns a check value for
comparing the engines' outputs: a checksum of the tokens, or a loss. Every engine runs in a separate process, so that
its memory is measured separately and its thread pools do not interfere with another engine's.
"""

import functools
import json
import os
import subprocess
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

# A callable returns its check value. If it runs an external program, it returns the same tuple as `timed` instead.
Call = Callable[[], float | tuple[float, float, float]]
STEPS = 20  # training steps per timed call


def text() -> str:
    from pydoc_data.topics import topics

    return " ".join(" ".join(topics.values()).encode("ascii", "ignore").decode().split())[:100_000]


def _prompts(tokenizer: Any, batch: int, length: int) -> list[list[int]]:
    ids = [tokenizer.encode(text()[row * 1000 :][: 10 * length].strip()) for row in range(batch)]
    return [row[:length] for row in ids]


@functools.cache
def _ours(model: str, dtype: str) -> Any:
    import minillm

    return minillm.load(model, dtype=dtype)


@functools.cache
def _theirs(model: str, dtype: str, device: str) -> tuple[Any, Any]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)
    return network, transformers.AutoTokenizer.from_pretrained(model)


@functools.cache
def _converted(model: str) -> Any:
    import ctranslate2

    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(model).convert(folder, force=True)
        return ctranslate2.Generator(folder, compute_type="float32", intra_threads=len(os.sched_getaffinity(0)))


def llama_cpp(model: str, dtype: str, prompt: int, new: int) -> Call:
    """Time llama.cpp with its benchmark program, llama-bench.

    llama-bench excludes the time to load the model, and feeds in random tokens instead of sampling.
    """
    import minillm

    folder = tempfile.TemporaryDirectory()  # `call` holds a reference, which keeps the folder from being deleted
    minillm.export(minillm.load(model), f"{folder.name}/a.gguf", quantize=dtype if dtype == "q8_0" else None)
    flags = f"-p 0 -n 0 -pg {prompt},{new} -r 1 -t {len(os.sched_getaffinity(0))} -o json".split()

    def call() -> tuple[float, float, float]:
        output = subprocess.check_output(["llama-bench", "-m", f"{folder.name}/a.gguf", *flags], stderr=subprocess.PIPE)
        return json.loads(output)[0]["avg_ns"] / 1e9, np.nan, np.nan

    return call


def decode(
    engine: str, device: str, model: str, dtype: str, batch: int, prompt: int, new: int, beams: int, top_p: float | None
) -> Call:
    if engine == "llama.cpp":
        return llama_cpp(model, dtype, prompt, new)

    def checksum(rows: list[list[int]]) -> float:
        assert [len(row) for row in rows] == [new] * batch, "a sequence ended early, so the workloads are not equal"
        return float(np.sum(np.array(rows) * np.arange(1, new + 1)))

    if engine == "minillm":
        import minillm

        ours = _ours(model, dtype)
        texts = list(map(ours.tokenizer.decode, _prompts(ours.tokenizer, batch, prompt)))
        strategy = (
            minillm.Beam(width=beams) if beams > 1 else minillm.Sample(top_p=top_p) if top_p else minillm.Greedy()
        )
        options = dict(strategy=strategy, max_new_tokens=new, seed=0)
        return lambda: checksum([result.tokens for result in minillm.generate(ours, texts, **options)])
    import torch

    if engine == "ctranslate2":
        import transformers

        generator, tokenizer = _converted(model), transformers.AutoTokenizer.from_pretrained(model)
        pieces = list(map(tokenizer.convert_ids_to_tokens, _prompts(tokenizer, batch, prompt)))
        options = dict(beam_size=beams, max_length=new, include_prompt_in_result=False)
        return lambda: checksum([result.sequences_ids[0] for result in generator.generate_batch(pieces, **options)])
    network, tokenizer = _theirs(model, dtype, device)
    ids = torch.tensor(_prompts(tokenizer, batch, prompt), device=device)
    options = dict(attention_mask=torch.ones_like(ids), num_beams=beams, max_new_tokens=new)
    return lambda: checksum(network.generate(ids, **options)[:, prompt:].tolist())


def score(engine: str, device: str, model: str, dtype: str, window: int, tokens: int) -> Call:
    if engine == "minillm":
        import minillm

        ours = _ours(model, dtype)
        scored = ours.tokenizer.decode(_prompts(ours.tokenizer, 1, tokens + 1)[0])
        return lambda: minillm.perplexity(ours, scored, window=window, stride=window, start_token=False).loss
    import torch

    network, tokenizer = _theirs(model, "float32", device)
    rows = torch.tensor(_prompts(tokenizer, 1, tokens + 1)[0], device=device).unfold(0, window + 1, window)

    @torch.inference_mode()
    def call() -> float:
        total = 0.0
        for part in rows.split(max(1, 1024 // window)):
            logits = network(part[:, :-1], use_cache=False).logits
            total += torch.nn.functional.cross_entropy(
                logits.flatten(0, 1), part[:, 1:].ravel(), reduction="sum"
            ).item()
        return total / tokens

    return call


def task(engine: str, device: str, model: str, dtype: str, pairs: list[tuple[str, str]]) -> Call:
    """Score (context, continuation) pairs. The check value is the mean loss per continuation.

    lm-evaluation-harness runs with the fastest of three batch sizes.
    """
    if engine == "minillm":
        import minillm

        return lambda: -float(np.mean([score.logprob for score in minillm.score(_ours(model, dtype), pairs)]))
    from lm_eval.models.huggingface import HFLM

    (network, tokenizer), requests = _theirs(model, dtype, device), [SimpleNamespace(args=pair) for pair in pairs]

    def call(harness: Any) -> float:
        return -float(np.mean([logprob for logprob, _ in harness.loglikelihood(requests, disable_tqdm=True)]))

    calls = [functools.partial(call, HFLM(network, tokenizer=tokenizer, batch_size=size)) for size in (2, 8, 32)]
    return min(calls, key=lambda call: timeit.timeit(call, number=1))


def count_tokens(model: str, pairs: list[tuple[str, str]]) -> int:
    return sum(len(_ours(model, "float32").tokenizer.encode("".join(pair))) for pair in pairs)


def train(engine: str, device: str, batch: int, **shape: Any) -> Call:
    if engine == "minillm":
        from benchmarks.steps import plan_for
        from minillm import Corpus, ModelConfig
        from minillm.core.train import dropout_rng
        from minillm.data.batches import Batches
        from minillm.data.store import TokenStore
        from minillm.system import hardware
        from minillm.system.progress import quiet
        from minillm.tokenization.tokenizer import Tokenizer
        from minillm.training.compiled_step import CompiledStep
        from minillm.training.dataset import Data

        config = ModelConfig(**shape, positions="learned", dtype=hardware.fastest_dtype(shape["width"]))
        store = TokenStore.cached(Corpus.from_texts([text()]), Tokenizer.from_merged(), quiet)
        data = Data(Batches(store, config.context, batch, 0), None, store, None, {})
        step_fn = CompiledStep(plan_for(config, optimizer="adamw", batch_size=batch))
        state = step_fn.make_state({})

        def steps() -> float:
            nonlocal state
            for step in range(1, STEPS + 1):
                state, metrics = step_fn(state, data.batch(step), dropout_rng(np.uint32(0), step - 1, batch), 1e-3)
            return float(metrics["loss"])

        return steps
    import torch

    from benchmarks.torch_gpt import GPT, stepper

    step = stepper(GPT(**shape | {"vocab_size": 50304 if device == "cuda" else shape["vocab_size"]}).to(device))
    rows = torch.tensor(list(text().encode()), device=device).unfold(0, shape["context"] + 1, 1)
    return lambda: float([step(rows[torch.randint(len(rows), (batch,))], 1e-3) for _ in range(STEPS)][-1])


def limit(engine: str, device: str, rows: int, size: int, columns: int, dtype: str) -> Call:
    """Multiply a [rows, size] matrix by a [size, columns] matrix, to measure the hardware's peak performance.

    The matmul is memory-bound with one row or one column, and compute-bound with many of both.
    """
    a, b = (np.random.default_rng(0).random((count, size), np.float32) for count in (rows, columns))
    if engine == "minillm":
        import jax

        x, y = jax.device_put((a.astype(dtype), b.astype(dtype)))
        product = jax.jit(lambda x, y: jax.numpy.dot(x, y.T, preferred_element_type="float32", precision="highest"))
        return lambda: float([product(x, y) for _ in range(3)][-1].block_until_ready().size)
    import torch

    x, y = (torch.tensor(array).to(device, getattr(torch, dtype)) for array in (a, b))
    return lambda: float([x @ y.T for _ in range(3)][-1][0, 0])


_prepared: dict[str, Call] = {}


def timed(work: str, engine: str, device: str, settings: dict[str, Any]) -> tuple[float, float, float]:
    """Run a workload once, and return the seconds taken, the check value and the peak resident memory in MB.

    This function requires Linux.
    """
    if (key := repr((work, settings))) not in _prepared:
        _prepared.clear()
        _prepared[key] = globals()[work](engine, device, **settings)
    Path("/proc/self/clear_refs").write_text("5")  # reset the peak resident memory (VmHWM)
    began = time.perf_counter()
    figure = _prepared[key]()
    seconds = time.perf_counter() - began
    if isinstance(figure, tuple):
        return figure
    return seconds, figure, int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def split_cpu(rows: int) -> None:
    """Configure the CPU devices and the memory allocator as `minillm train` and `minillm eval` do."""
    from minillm.cli import runtime

    runtime.split_cpu(rows)
    runtime.reuse_memory()


def write_random_gpt2(folder: str) -> None:
    """Export a randomly initialized model with GPT-2's architecture, so that no download is needed.

    Its vocabulary is filled with two-byte tokens.
    """
    import jax

    import minillm
    from minillm.tokenization.tokenizer import Tokenizer

    config = minillm.ModelConfig(vocab_size=50257, context=1024, layers=12, heads=12, width=768, positions="learned")
    tokenizer = Tokenizer.from_merged(pair.to_bytes(2) for pair in range(2**16 - 50_000, 2**16))
    minillm.export(minillm.Checkpoint(minillm.GPT(config, key=jax.random.key(0)), tokenizer), folder)
