"""What a call of `train` asks for, and which stored run it means, if any."""

import functools
import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from minillm.checkpoint import Checkpoint, require_checkpoint, require_unrounded
from minillm.core.config import ModelConfig
from minillm.data.hold_out import HOLD_OUT
from minillm.errors import UsageError, require
from minillm.experiments.fingerprint import digest
from minillm.experiments.model_class import Params, params_of, without_heads
from minillm.storage import loading, native, runs
from minillm.system import hardware
from minillm.system.progress import log
from minillm.tokenization.tokenizer import Tokenizer
from minillm.training import find_run, minutes
from minillm.training.config import TrainConfig, fill, model_config, vocab_size, with_defaults
from minillm.training.find_run import Saved, Settings
from minillm.training.plan import OwnCode
from minillm.training.validation_split import Sides, Texts

# These flags decide a run's result as they stand. Any other belongs to the model, is known by content, or is free.
DECIDING = ["steps", "batch_size", "learning_rate", "warm_up", "decay", "weight_decay", "clip", "freeze_trunk", "seed"]
DECIDING += ["val_tokens", "embedding_rate"]


class Request:
    def __init__(self, asked: TrainConfig, own: OwnCode):
        self.asked, self.own, self.out = asked, own, Path(asked.out).expanduser() if asked.out else None
        self.base = self._initial_model()
        self.init = self.base and _digest(params_of(self.base.model))
        self.tokenizer = _given_tokenizer(asked.tokenizer)
        self.texts = Texts(asked)
        self.hold_out = minutes.hold_out(asked) if asked.minutes else with_defaults(asked).hold_out
        stats = self.texts.text.stats
        fits_the_text = stats.has_loss_mask or (stats.are_samples and stats.are_short)
        self.context_is_open = not asked.context and bool(asked.init or fits_the_text)

    def _initial_model(self) -> Checkpoint | None:
        base: Any = self.asked.init
        if not base:
            return None
        if isinstance(base, str | os.PathLike):
            try:
                model_class = loading.class_for(base, self.own.model)
                base = loading.read_checkpoint(base, model_class, self.asked.allow_changed_code)
            except UsageError as error:
                if not (self.out and runs.saved_steps(self.out)):
                    raise
                log.warning(f"--init does not open, so {self.out} goes on from its own checkpoint. ({error})")
                return None
        require_checkpoint(base)
        require_unrounded(params_of(base.model))
        future = base.model.config.future
        if future and not future.layers and future.drafts_only != self.asked.drafts_only:
            log.info("--init's look-ahead heads are left behind: they were trained for another purpose.")
            return replace(base, model=without_heads(base.model))
        return base

    def earlier_run(self) -> Saved | None:
        """The run in --out must be this command's. Without --out, it is any under checkpoints/ that is."""
        for saved in find_run.stored_runs(self.out):
            try:
                timed = saved.training["chosen"].get("minutes")
                before = f"--minutes {timed:g}" if timed else "no --minutes"
                remedy = "Repeat its command, carry it on with its flags and more --steps, or choose another --out."
                require(self.asked.minutes in (None, timed), f"{saved.run} holds a run that had {before}. {remedy}")
                chosen = self.recalled(saved)
                model = native.model_settings(native.stored_config(self.model(self.filled(chosen), saved)))
                if not self.out:  # before the text is split as that run split it
                    find_run.require_same_run(saved, model | self._settings(chosen), may_be_longer=False)
                find_run.require_same_run(saved, model | self.deciding(chosen, saved))
                return saved
            except UsageError as error:
                # Other text means another folder, so an unfinished run would be started again in silence.
                is_ours = saved.run.name.startswith(f"{self.texts.name}-") and not runs.read_result(saved.run)
                if self.out or (is_ours and isinstance(error, find_run.ReadOtherwise)):
                    raise
        return None

    def recalled(self, saved: Saved) -> Settings:
        """What that run chose, as far as this command leaves it to choose."""
        chosen = dict(saved.training["chosen"])
        if (timed := chosen.pop("minutes", None)) != self.asked.minutes:  # its choices are now given as flags
            chosen = {"attention_dropout": chosen.get("attention_dropout")}
        elif not (timed or self.context_is_open):
            chosen.pop("context", None)  # it is the preset's
        return chosen | {"dtype": saved.settings["dtype"]} if self.out else chosen

    def filled(self, chosen: Settings) -> TrainConfig:
        """A flag wins over what was chosen, and that over the preset."""
        defaults: Settings = {"hold_out": self.hold_out}
        is_new = not (self.asked.init or str(self.asked.preset).startswith("gpt2"))
        if is_new and self.texts.text.stats.are_short:  # so that no prompt ends inside a token
            defaults["tokenizer"] = "bytes"
        return with_defaults(fill(self.asked, defaults | chosen))

    def sides(self, earlier: Saved | None) -> Sides:
        """A run goes on with the hold-out that it began with."""
        if earlier and (tail := earlier.training["tail"]):
            most = self.hold_out or HOLD_OUT
            return self.texts.with_a_tail(min(most, tail) if self.asked.init else most)
        return self.texts.split_as(earlier.folder) if earlier and self._lacks_its_base else self._by_content

    @functools.cached_property
    def _by_content(self) -> Sides:
        return self.texts.split(self.hold_out, self.base, self.asked.drafts_only)

    @property
    def _lacks_its_base(self) -> bool:
        """Then the run in --out holds all that it needs."""
        return bool(self.asked.init and not self.base)

    def model(self, config: TrainConfig, earlier: Saved | None) -> ModelConfig:
        """A new model's vocabulary and context may still change, once the text is tokenized."""
        base = self.base.model.config if self.base else None
        model = model_config(config, native.config_of(earlier.header) if earlier and self._lacks_its_base else base)
        return replace(model, dtype=config.dtype or hardware.fastest_dtype(model.width))

    def deciding(self, chosen: Settings, earlier: Saved | None) -> Settings:
        """All that decides the result, beside the model's config. Files are known by content, so they may move."""
        sides = self.sides(earlier)
        return self._settings(chosen) | dict(
            init=earlier.settings["init"] if earlier and self._lacks_its_base else self.init,
            data=sides.train.stats.digest,
            val_data=sides.val.stats.digest,
            weights=_shares(self.asked, sides),
            dtype=self.model(self.filled(chosen), earlier).dtype,
        )

    def _settings(self, chosen: Settings) -> Settings:
        """The steps and the context are None while they are left to the text or the clock."""
        config, own = self.filled(chosen), self.own
        return {name: getattr(config, name) for name in DECIDING} | dict(
            model_class=native.class_name(own.model),
            loss=_name_of(own.loss),
            optimizer=f"{_name_of(own.optimizer)}()" if own.optimizer else config.optimizer,
            tokenizer=digest(self.tokenizer.identity)[:12] if self.tokenizer else config.tokenizer,
            context=chosen.get("context") if self.context_is_open else config.context,
        )


def _given_tokenizer(name: Any) -> Tokenizer | None:
    """One that is read from files."""
    try:
        return None if name is None or vocab_size(name) else loading.load_tokenizer(name)
    except UsageError as error:
        raise UsageError(f"--tokenizer takes bytes, gpt2, bpe:SIZE, a tokenizer.json or a model. {error}") from None


def _digest(params: Params) -> str:
    digest = hashlib.sha256()
    for array in params.values():
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _name_of(function: object) -> str | None:
    function = getattr(function, "func", function)  # of a functools.partial
    return None if function is None else getattr(function, "__name__", type(function).__name__)


def _shares(config: TrainConfig, sides: Sides) -> list[float] | None:
    """Of the sources that have training text."""
    if not config.weights:
        return None
    text, names = sides.train, cast(Any, config.data)
    is_one_text = sides.tail and len(text.sources) < len(config.weights)
    require(
        not is_one_text, "That model held out the end of all its sources together. With --weights, give --val-data."
    )
    weights = dict.fromkeys(text.sources, 0.0)
    for name, weight in zip(names if isinstance(names, tuple) else names.origin[0], config.weights, strict=True):
        if weight:
            require(text.stats.documents.get(name), f"{name} adds no text to train on. Give it a weight of 0.")
            weights[name] += weight / sum(config.weights)
    return list(weights.values())
