"""Files from the Hugging Face hub."""

from contextlib import suppress
from pathlib import Path

from minillm.errors import UsageError


def fetch(repo: str, name: str, *, repo_type: str = "model", revision: str | None = None) -> Path | None:
    """The local copy of a file, or None if the repository has no such file. A cached file costs no request."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache  # slow to import, and often unneeded

    try:
        if cached := try_to_load_from_cache(repo, name, repo_type=repo_type, revision=revision):
            return Path(cached) if isinstance(cached, str) else None  # the cache also remembers what is absent
        with suppress(errors.RemoteEntryNotFoundError):
            return Path(hf_hub_download(repo, name, repo_type=repo_type, revision=revision))
        return None
    except Exception as error:  # the client's failures share no narrower base class
        raise UsageError(
            f"Cannot get {name} of {repo} from the Hugging Face hub ({type(error).__name__}). "
            "Check the name and your connection, or give the path of a local copy."
        ) from error
