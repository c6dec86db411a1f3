"""The plug-ins. No other general module names one."""

from workers.envs.plugin import Plugin
from workers.envs.router.account import open_account
from workers.envs.router.plugin import Router

PLUGINS: tuple[type[Plugin], ...] = (Router,)
open_resources = open_account
"""One account serves every plug-in that calls a model, so that a stage has one ledger and one limit."""
