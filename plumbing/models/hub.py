"""Find a model's files, in a folder or on the Hugging Face Hub."""

from functools import cache
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

from common import Row, UserError
from plumbing.files import read_json
from plumbing.messages import blame


def model_file(model: str, name: str, needed: bool = False) -> Path:
    """The path of a model's file, downloaded if need be. Unless it is `needed`, it may not exist.

    Each file is requested by name, since a mirror of the hub may not be able to list them.
    """
    if Path(model).is_dir():
        return Path(model, name)
    with blame(f"no such folder, and the hub did not give {name}"):
        cached = hub.try_to_load_from_cache(str(model), name)  # a path, a noted 404, or None
        is_offline = _is_cached(str(model)) and _is_out_of_reach(str(model))
        if not (needed or isinstance(cached, str)) and (is_offline or cached is not None):
            return Path(model, name)
        try:
            return Path(hub.hf_hub_download(str(model), name, local_files_only=is_offline))
        except LocalEntryNotFoundError as error:  # the hub failed, and the cache has no copy
            if needed or _status(error.__cause__) != 404:
                raise UserError(f"{error.__cause__ or ''} {error}") from error
        except EntryNotFoundError:
            if needed:
                raise
    return Path(model, name)


def _is_cached(model: str) -> bool:
    names = ("config.json", "tokenizer.json", "adapter_config.json")
    return any(isinstance(hub.try_to_load_from_cache(model, name), str) for name in names)


@cache
def _is_out_of_reach(model: str) -> bool:
    """Whether there is no network, or no access. This asks once, where a download would retry."""
    url = hub.hf_hub_url(model, "config.json")
    try:
        hub.get_hf_file_metadata(url, timeout=hub.constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:  # its class depends on huggingface_hub's HTTP library
        return _status(error) in (None, 401, 403)
    return False


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def optional_json(model: str, name: str) -> Row:
    return read_json(model_file(model, name), optional=True)
