"""What a launch has to know when it is the entry point of `ray job submit`."""

import os
from collections.abc import Iterable

_WAIT_VARIABLE, _DEFAULT_WAIT_SECONDS = "RAY_JOB_STOP_WAIT_TIME_S", 3


def short_grace_warning(graces: Iterable[float]) -> str | None:
    """For an embedded Ray, whose commands are the job's own processes. A joined cluster's are out of its reach."""
    setting, grace = os.environ.get(_WAIT_VARIABLE, ""), max(graces, default=0)
    wait = int(setting) if setting.isdecimal() else _DEFAULT_WAIT_SECONDS
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ or grace <= wait:
        return None
    return (
        f"Warning: `ray job stop` would kill the commands after {wait} s, although their grace is up to {grace:g} s. "
        f"Stop the sweep with `cancel`, or raise {_WAIT_VARIABLE} in the job's env_vars."
    )
