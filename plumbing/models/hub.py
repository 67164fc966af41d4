"""Find a model's files, in a folder or on the Hugging Face Hub."""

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
        try:
            return Path(hub.hf_hub_download(str(model), name))
        except LocalEntryNotFoundError as error:  # the hub failed, and the cache has no copy
            if _is_hub_fault(error.__cause__) and not _is_known_absent(model, name):
                raise UserError(str(error.__cause__)) from error
            if needed:
                raise
        except EntryNotFoundError:
            if needed:
                raise
    return Path(model, name)


def _is_hub_fault(cause: BaseException | None) -> bool:
    """Whether the hub was reached but failed, so that we cannot tell if the file exists.

    Offline, a file that is not in the cache counts as absent.
    """
    # The class depends on the HTTP library, which changes with the version of huggingface_hub.
    offline = cause is None or any("Connect" in kind.__name__ for kind in type(cause).__mro__)
    status = getattr(getattr(cause, "response", None), "status_code", None)
    return not offline and status != 404


def _is_known_absent(model: str, name: str) -> bool:
    return hub.try_to_load_from_cache(str(model), name) is not None  # the cache notes each 404


def optional_json(model: str, name: str) -> Row:
    return read_json(model_file(model, name), optional=True)
