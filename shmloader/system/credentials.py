"""What workers need in order to reach remote storage as the trainer would."""

import contextlib
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shmloader.errors import SpecError
from shmloader.text import is_remote

_S3_VARIABLES = {
    "AWS_ACCESS_KEY_ID": "access_key",
    "AWS_SECRET_ACCESS_KEY": "secret_key",
    "AWS_SESSION_TOKEN": "session_token",
    "AWS_DEFAULT_REGION": "region",
    "AWS_REGION": "region",
    "AWS_ENDPOINT_URL": "endpoint_override",
    "AWS_ENDPOINT_URL_S3": "endpoint_override",
    "AWS_DEFAULT_PROFILE": "profile",
    "AWS_PROFILE": "profile",
    "AWS_CONFIG_FILE": "config_file",
    "AWS_SHARED_CREDENTIALS_FILE": "credentials_file",
}


def pickled_storage(options: Mapping[str, Any] | None, paths: list[str]) -> bytes:
    """The options, and this process's own credentials, since a daemon has another environment."""
    if options is not None and not isinstance(options, Mapping):
        raise SpecError(f"storage_options must be a dict, not a {type(options).__name__}")
    schemes = {path.partition(":")[0].lower() for path in paths if is_remote(path)}
    if not schemes:
        return b""
    options = dict(options or {})
    ambient: dict[str, dict[str, str]] = {}
    if schemes & {"s3", "s3a"}:
        ambient["s3"] = _from_environment(_S3_VARIABLES)
        for name in ambient["s3"].keys() & {"config_file", "credentials_file"}:
            ambient["s3"][name] = os.path.abspath(os.path.expanduser(ambient["s3"][name]))
    if "hf" in schemes:
        ambient["hf"] = _from_environment({"HF_ENDPOINT": "endpoint"})
        if options.get("token") in (None, True):
            options.pop("token", None)
            ambient["hf"] |= _hub_login()
    try:
        return pickle.dumps((options, ambient))
    except Exception as error:
        raise SpecError(
            f"storage_options cannot be sent to workers ({type(error).__name__}); use plain values",
            code="cannot_ship",
        ) from None


def _from_environment(names: dict[str, str]) -> dict[str, str]:
    """The settings that variables give. Of two variables for one setting, the later one counts."""
    return {to: value for name, to in names.items() if (value := os.environ.get(name))}


def _hub_login() -> dict[str, str]:
    """The Hub token, or the file of a saved login, which workers read again after a refusal."""
    try:
        from huggingface_hub import constants, get_token
    except ImportError:
        raise SpecError(
            "hf:// needs huggingface_hub; install shmloader with its `remote` extra"
        ) from None
    if not (token := get_token()):
        return {}
    saved = Path(constants.HF_TOKEN_PATH).absolute()
    with contextlib.suppress(OSError, UnicodeError):
        if saved.read_text().strip() == token:
            return {"login_file": str(saved)}
    return {"token": token}
