"""`--env`, `--secret` and `--unset`: an endpoint's variables, and its secrets."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from huggingface_hub import constants

from endpoint_handlers.console import Failure, keep_secret, redacted, warn
from endpoint_handlers.hub.options import DeployOptions

API_KEY = "API_KEY"

_NAME = re.compile("[A-Za-z_][A-Za-z0-9_]*")
_SECRET_NAME = re.compile("(.*_)?(API_KEY|TOKEN|SECRET|PASSWORD)", re.IGNORECASE)


def _read_secret(name: str) -> str:
    """No message quotes what was typed, which may be the secret in place of its name."""
    if not _NAME.fullmatch(name):
        raise Failure("--secret takes only a name. Put the value in this shell's environment.")
    if not (value := os.environ.get(name, "")).strip():
        is_name = name.isupper() and name not in os.environ.values()
        which = name if is_name else "A name given to --secret"
        raise Failure(
            f"{which} is not set in this shell, where --secret reads it. Export it first."
        )
    keep_secret(value)
    return value


def _read_setting(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and _NAME.fullmatch(name)):
        raise Failure("--env takes NAME=VALUE, as in --env LOG_FORMAT=json.")
    if _SECRET_NAME.fullmatch(name) or "<token>" in redacted(value):
        raise Failure(
            f"{name} looks like a secret, and the platform shows what --env sets. "
            f"Export it in this shell, and pass --secret {name}."
        )
    return name, value


@dataclass(frozen=True)
class Variables:
    """What the command line asks for."""

    env: dict[str, str]
    unset: list[str]
    secrets: dict[str, str] = field(repr=False)

    @classmethod
    def read(cls, options: DeployOptions) -> "Variables":
        secrets = {name: _read_secret(name) for name in options.secret or ()}
        if secrets:
            constants.HF_DEBUG = False  # with which huggingface_hub logs each request's body
        env, unset = dict(map(_read_setting, options.env or ())), options.unset or []
        if not all(map(_NAME.fullmatch, unset)):
            raise Failure("--unset takes only a name.")
        names = [*env, *secrets, *{*unset}]
        if twice := sorted({name for name in names if names.count(name) > 1}):
            raise Failure(f"Give {', '.join(twice)} to only one of --env, --secret and --unset.")
        return cls(env, unset, secrets)

    def applied(self, settings: dict[str, Any], model: dict[str, Any]) -> dict[str, Any]:
        """`settings` with these variables. `model` is the endpoint's, or empty for a new one."""
        before, stored = settings.get("env", model.get("env") or {}), model.get("secrets") or {}
        for name in self.unset:
            if name not in {*before, *stored}:
                has = ", ".join(sorted({*before, *stored})) or "none"
                warn(f"--unset {name} changes nothing. The endpoint's variables are: {has}.")
        leaving = {*self.unset, *self.secrets}
        env = {name: value for name, value in before.items() if name not in leaving} | self.env
        changes: dict[str, Any] = {"env": env} if env != before else {}
        dropped = stored.keys() & {*self.unset, *self.env}
        if self.secrets or dropped:
            if lost := sorted(stored.keys() - dropped - self.secrets.keys()):
                raise Failure(
                    "An update sends all of an endpoint's secrets, and the platform does not give "
                    f"their values back, so this could lose {', '.join(lost)}. Pass each with "
                    "--secret to keep it, or with --unset to drop it."
                )
            changes["secrets"] = self.secrets
        return settings | changes
