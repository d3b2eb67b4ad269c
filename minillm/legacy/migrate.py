"""Upgrading the header of an older checkpoint. Each step fills in fixed values, never the current defaults."""

import math
import re
from typing import Any

Header = dict[str, Any]  # the contents of checkpoint.json


def upgrade(header: Header, marker: dict[str, Any], result: dict[str, Any]) -> Header:
    """Convert a header to the current format, given the run's run.json and result.json. `format` is not changed."""
    if header["format"] < 2:
        _to_format_2(header)
    if header["format"] < 3:
        _to_format_3(header)
    if header["format"] < 4:
        _to_format_4(header, marker.get("budget", {}), result.get("flags", []))
    if header["format"] < 5:
        _to_format_5(header)
    if header["format"] < 6:
        _to_format_6(header, result)
    return header


def _to_format_2(header: Header) -> None:
    header |= {"class": None, "tokenizer": None}
    header["model"] |= dict(block="gpt2", kv_heads=None, mlp_width=None, rope_base=10000.0, norm_epsilon=1e-5)
    if future := header["model"]["future"]:
        future["drafts_only"] = False
    if training := header["training"]:
        training["settings"] |= dict(model_class=None, loss=None, warm_up=0.05, decay=0.6, weight_decay=0.1, clip=1.0)
        training |= {"order": training["settings"]["seed"], "keep": None}


def _to_format_3(header: Header) -> None:
    header |= {"token_roles": {}, "chat_template": None}
    header["model"]["rope_scaling"] = None
    if training := header["training"]:
        training |= {"behaviour": {}, "code": None}


def _to_format_4(header: Header, budget: dict[str, Any], flags: list[str]) -> None:
    model, training = header["model"], header["training"]
    model["attention_dropout"] = model["dropout"] > 0
    measured = training["behaviour"] if training else {}
    predictions = {name.removeprefix("predictions:"): x for name, x in measured.items() if "predictions:" in name}
    header["predictions"] = predictions if predictions or header["class"] else None
    if not training:
        return

    settings = training["settings"]
    chosen = {"dtype": settings["dtype"]}
    # The context was derived from the --init model, and in format 3 also from the longest example.
    if not settings["context"]:
        short = settings.get("drafts_only") or (model["block"] == "llama" and model["context"] > 1024)
        usual = min(128, model["context"]) if short else model["context"]
        chosen["context"] = settings["context"] = max(map(int, predictions), default=usual - 1) + 1
    # This is a preset's context, which was used even if it truncated examples.
    elif not settings["init"] and settings["context"] in (64, 256, 1024):
        chosen["context"] = settings["context"]
    if settings["dropout"]:
        chosen["attention_dropout"] = True
    if settings["init"] and settings["steps"] == 200:
        chosen["steps"] = 200
    if budget:
        chosen |= dict(warm_up=0.05, decay=0.6, weight_decay=0.1, clip=1.0, minutes=budget["minutes"])
        chosen |= budget["chosen"]
    # From format 4 on, the model's settings are stored only in `model`.
    for name in {*model, "future_layers", "future_input", "lookahead", "drafts_only"} - {"context"}:
        settings.pop(name, None)

    training["chosen"] = chosen
    training["hold_out"] = (
        int(flags[flags.index("--hold-out") + 1]) if "--hold-out" in flags else chosen.get("hold_out")
    )
    training["behaviour"] = {}


def _to_format_5(header: Header) -> None:
    header |= {"samples": False, "unspaced": ""}
    header["model"]["embedding_std"] = 0.02
    if training := header["training"]:
        training["settings"] |= {"weights": None, "embedding_rate": 1.0}
        if training["settings"]["tokenizer"] == "bpe:1024":  # the presets' default, even for short documents
            training["chosen"].setdefault("tokenizer", "bpe:1024")
        training["tail"] = training.pop("hold_out") or 10**6
        training |= {"older_batches": True, "program": None, "probe": training.pop("behaviour")}


def _to_format_6(header: Header, result: dict[str, Any]) -> None:
    header |= {
        "fingerprint": None,
        "separator": False,
        "examples": header["samples"] or result.get("val_exact") is not None,
    }
    if not (training := header["training"]):
        return
    training |= {"first_format": 4 if training.pop("older_batches") else 5, "best_exact": None}
    program = training["program"] or {"versions": {"minillm": "0.2.0 or earlier"}}
    # Format 5 recorded library versions only for unmodified code. Its traced training step is the same as in format 6.
    versions = dict(re.findall(r"(jax|flax|optax|Python) (3\.\d+|[^,]+)", program.pop("release", None) or ""))
    outputs: dict | None = None if header["predictions"] is None else {}
    training["program"] = {"versions": versions, "outputs": outputs, "earlier": []} | program | {"loop": None}


def same_old_code(a: dict[str, Any], b: dict[str, Any]) -> bool:
    """Return whether two runs used the same code, given the `training` entries of their headers.

    Format 3 identified the code by a hash, and format 4 by measurements of a training step.
    """
    tolerances = {"batches": 0, "schedule": 1e-6, "initial weights": 1e-5, "gradient": 1e-3, "optimizer": 1e-3}
    first, second = a.get("probe", {}), b.get("probe", {})
    for name in first | second:
        tolerance = tolerances.get(name.partition(":")[0], 2e-5)  # the names that are not listed are losses
        if not math.isclose(first.get(name, 0), second.get(name, 0), rel_tol=tolerance, abs_tol=tolerance):
            return False
    return a.get("code") == b.get("code")
