"""From a config to a run that is ready to step: its text, folder, tokenizer, model and place in the schedule."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import jax

from minillm.errors import UsageError, require
from minillm.evaluation.perplexity import Protocol
from minillm.model.gpt import GPT
from minillm.model.weights import Weights, require_model_class, weights_of, without_drafter
from minillm.storage import native, runs, sources
from minillm.storage.checkpoint import Checkpoint
from minillm.system import devices, hardware
from minillm.system.progress import Reporter, log
from minillm.text.batches import Batches
from minillm.text.corpus import Corpus
from minillm.text.store import TokenStore
from minillm.training import budget, data, identity, resuming
from minillm.training.config import Recipe, TrainConfig, lengths, model_config, resolve
from minillm.training.events import tensorboardx
from minillm.training.identity import Settings
from minillm.training.run import Run
from minillm.training.step import Design, Loss
from minillm.training.trainer import Plan, Trainer


@dataclass
class Job:
    config: TrainConfig  # with every choice filled in
    recipe: Recipe
    run: Run
    plan: Plan
    batches: Batches
    val_text: Corpus
    val_store: TokenStore
    protocol: Protocol
    given: Weights  # the host arrays to start from
    tokens_trained: int

    def trainer(self) -> Trainer:
        given, self.given = self.given, {}  # so that the host's copy is freed
        return Trainer(self.plan, self.recipe, self.batches, given, self.tokens_trained)

    def epochs(self, steps: int) -> float:
        return steps * self.batches.size / self.batches.per_epoch


@contextlib.contextmanager
def open_job(request: TrainConfig, kind: type[GPT], loss: Loss | None, progress: Reporter) -> Iterator[Job]:
    clock = budget.Clock(request.minutes)
    require_model_class(kind)
    if request.tensorboard:
        tensorboardx()
    config = budget.with_hold_out(request) if request.minutes else resolve(request)
    if config.tokenizer and not request.minutes:  # a model that cannot fit is refused before a large text is read
        Plan(Design(model_config(config), kind, loss), Recipe.of(config))
    start = _initial_model(config, kind)
    if not config.data:
        log.info("There is no --data, so the text is Python's help topics.")
    known = {"init": start and identity.weights_digest(start), "model_class": native.class_name(kind)}
    known["loss"] = identity.function_name(loss) if loss else None

    def settings_of(config: TrainConfig, texts: tuple[Corpus, Corpus]) -> Settings:
        return identity.deciding_settings(config, data=texts[0].survey.digest, val_data=texts[1].survey.digest, **known)

    path, (text, val_text) = _find_run(config, settings_of)
    run = Run(path, writer=jax.process_index() == 0)
    with run.claimed():
        stored = resuming.stored_settings(path)
        base = native.read_config(stored[0]) if stored else start.model.config if start else None
        if request.minutes:
            config = budget.recall(config, path) if stored else budget.choose(config, text, base, clock)
        run.settings, run.keep = settings_of(config, (text, val_text)), config.keep
        if stored:  # an unset --dtype means the run's own, and so does an --init that no longer opens
            run.settings |= {name: stored[1][name] for name in ("dtype", "init") if run.settings[name] is None}
            resuming.refuse_changes(path, stored[1], run.settings)
            tokenizer = native.read_tokenizer(stored[0])
        else:
            data.warn_of_leaks(text, val_text)
            tokenizer = start.tokenizer if start else data.make_tokenizer(str(config.tokenizer), text)
        model = model_config(config, base) if base else replace(model_config(config), vocab_size=tokenizer.vocab_size)
        run.settings["dtype"] = run.settings["dtype"] or hardware.fastest_dtype(model.width)
        config, model = replace(config, dtype=run.settings["dtype"]), replace(model, dtype=run.settings["dtype"])

        recipe = Recipe.of(config)
        plan, (context, window) = Plan(Design(model, kind, loss), recipe), lengths(config, model)
        store, val_store = (TokenStore.cached(corpus, tokenizer, progress) for corpus in (text, val_text))
        batches = Batches(store, context, recipe.batch_size, config.seed)
        data.check_batches(batches, text)
        given, protocol = _usable_weights(start, plan), Protocol.choose(model, window)
        job = Job(config, recipe, run, plan, batches, val_text, val_store, protocol, given, 0)
        del start, given
        steps = config.steps
        if config.epochs:
            steps = math.ceil(config.epochs * batches.per_epoch / batches.size)
        steps = steps or budget.steps_that_fit(config, Trainer(plan, recipe, batches, job.given), len(val_store), clock)
        job.config, job.recipe = replace(config, epochs=None, steps=steps), replace(recipe, steps=steps)
        run.settings["steps"] = steps
        _take_up(job, kind)
        if run.step < steps or not runs.read_result(path):
            run.begin(budget.record(request, job.config), config.tensorboard)
        yield job


def _take_up(job: Job, kind: type[GPT]) -> None:
    run, config = job.run, job.config
    # A model that is tuned on the text that it was trained on must not meet the same batches again.
    run.order = config.seed ^ int((run.settings["init"] or "0")[:8], 16)
    if saved := resuming.resume(run, job.recipe, kind):
        job.given, job.tokens_trained = weights_of(saved[0].model) | saved[1], saved[0].tokens_trained or 0
    job.batches = replace(job.batches, seed=run.order)
    # This also holds the writer back until every process has read the folder.
    agreed = devices.same_on_all_hosts((run.settings, run.step, config.pause_at, config.eval_every, config.save_every))
    require(agreed, "The processes differ in flags, text or step. Give them one command and one shared --out.")
    ahead = (config.pause_at or job.recipe.steps) >= run.step
    require(ahead, f"{run.path} is already at step {run.step}. Raise or drop --pause-at.")


def _initial_model(config: TrainConfig, kind: type[GPT]) -> Checkpoint | None:
    try:
        start = sources.read_checkpoint(config.init, kind) if config.init else None
    except UsageError as error:
        if not (config.out and runs.saved_steps(Path(config.out).expanduser())):
            raise
        log.warning(f"--init does not open, so {config.out} goes on from its own checkpoint. ({error})")
        return None
    if start and start.model.config.drafts_only and not config.drafts_only:
        log.info(f"{config.init}'s drafting heads are left behind: they guess for the model as it was.")
        return replace(start, model=without_drafter(start.model))
    return start


def _usable_weights(start: Checkpoint | None, plan: Plan) -> Weights:
    """A user's class may replace parts of the model that it starts from."""
    weights, wanted = weights_of(start.model) if start else {}, plan.layout.trainable | plan.layout.frozen
    usable = {name: x for name, x in weights.items() if name in wanted and x.shape == wanted[name].shape}
    if unused := [name for name in weights if name not in usable]:
        log.warning(
            f"{plan.design.kind.__name__} has no place for {len(unused)} of --init's weights, such as {unused[0]}."
        )
    return usable


Texts = tuple[Corpus, Corpus]


def _find_run(config: TrainConfig, settings_of: Callable[[TrainConfig, Texts], Settings]) -> tuple[Path, Texts]:
    """A run of format 1 may have read its files in another way, and goes on as it began."""

    def place(format_1: bool) -> tuple[Path, Texts, bool]:
        settings = settings_of(config, texts := data.open_corpora(config, format_1))
        path = Path(config.out or identity.default_folder(config, settings)).expanduser()
        stored = resuming.stored_settings(path)
        return path, texts, stored is not None and all(stored[1][n] == settings[n] for n in ("data", "val_data"))

    def as_format_1() -> tuple[Path, Texts] | None:
        folders = [Path(config.out).expanduser()] if config.out else Path("checkpoints").glob("*")
        if any(runs.read_marker(folder).get("format") == 1 for folder in folders):
            with contextlib.suppress(UsageError):
                path, texts, found = place(format_1=True)
                if found and runs.read_marker(path).get("format") == 1:
                    log.warning(f"{path} goes on reading its files as it began. A new --out would read them as above.")
                    return path, texts
        return None

    try:
        path, texts, found = place(format_1=False)
    except UsageError:
        if earlier := as_format_1():
            return earlier
        raise
    return (not found and as_format_1()) or (path, texts)
