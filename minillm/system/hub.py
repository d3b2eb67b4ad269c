"""Downloading files from the Hugging Face hub."""

from pathlib import Path
from typing import Any

from minillm.errors import UsageError


def fetch(
    repo: str, name: str, *, repo_type: str = "model", revision: str | None = None, optional: bool = False
) -> Path | None:
    """Return the local path of a file's current version, or None if the repository has no such file.

    When offline, the cache is used. As in transformers, an optional file that is not cached then counts as absent.
    """
    import huggingface_hub as hub  # slow to import, and often unneeded

    place: Any = dict(repo_type=repo_type, revision=revision)

    def status(file: str) -> int | None:
        """Return the HTTP status of a single request for the file, or None if there is no response.

        When offline, a download would instead retry for many seconds before failing on a file that is not cached.
        """
        try:
            hub.get_hf_file_metadata(hub.hf_hub_url(repo, file, **place))
        except hub.errors.HfHubHTTPError as error:
            return error.response.status_code
        except Exception:
            return None
        return 200

    try:
        if optional and not isinstance(hub.try_to_load_from_cache(repo, name, **place), str):
            answer = status(name)
            if answer == 404 or not (answer or status("config.json")):  # a second request confirms being offline
                return None
        return Path(hub.hf_hub_download(repo, name, **place))
    except hub.errors.RemoteEntryNotFoundError:
        return None
    except hub.errors.GatedRepoError:
        raise UsageError(f"{repo} is gated. Accept its terms on its hub page, then run `hf auth login`.") from None
    except Exception as error:  # the client's exceptions have no narrower common base class
        raise UsageError(
            f"Cannot get {name} of {repo} from the Hugging Face hub ({type(error).__name__}). Check the name and your "
            "connection, run `hf auth login` if it is private, or give a local copy. HF_HUB_OFFLINE=1 uses the cache."
        ) from error
