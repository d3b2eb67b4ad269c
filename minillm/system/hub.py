"""Files from the Hugging Face hub."""

from pathlib import Path

from minillm.errors import UsageError
from minillm.system.progress import log


def fetch(
    repo: str, name: str, *, repo_type: str = "model", revision: str | None = None, optional: bool = False
) -> Path | None:
    """The current copy of a file, or None if the repository has no such file.

    Offline, the cache answers, and an optional file that it lacks is taken to be absent, as transformers takes it.
    """
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache  # slow to import, and often unneeded

    try:
        cached = try_to_load_from_cache(repo, name, repo_type=repo_type, revision=revision)
        if optional and not isinstance(cached, str) and not _is_served(repo, name, repo_type, revision):
            return None
        return Path(hf_hub_download(repo, name, repo_type=repo_type, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError:
        raise UsageError(f"{repo} is gated. Accept its terms on its hub page, then run `hf auth login`.") from None
    except Exception as error:  # the client's failures share no narrower base class
        raise UsageError(
            f"Cannot get {name} of {repo} from the Hugging Face hub ({type(error).__name__}). Check the name and your "
            "connection, run `hf auth login` if it is private, or give the path of a local copy."
        ) from error


def _is_served(repo: str, name: str, repo_type: str, revision: str | None) -> bool:
    """Ask once. Offline, a download would retry for many seconds before it gave up on a file that is not cached."""
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    try:
        get_hf_file_metadata(hf_hub_url(repo, name, repo_type=repo_type, revision=revision))
    except Exception as error:  # absent, or out of reach
        if isinstance(error, errors.HfHubHTTPError) and (status := error.response.status_code) != 404:
            log.warning(f"The hub answered {status} for {name} of {repo}, so the model opens without it.")
        return False
    return True
