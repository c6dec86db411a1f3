"""The plug-ins, and the settings that they add. No other general module names one."""

from workers.envs.plugin import Plugin
from workers.envs.router.plugin import BillingSettings, Router, RouterField, TrainingBillingSettings

PLUGINS: tuple[type[Plugin], ...] = (Router,)


class PluginSettings(RouterField):
    """Their fields of `--env`. Each plug-in adds a base class."""


# One account serves every plug-in that calls a model, so that a stage has one ledger and one limit.
ResourceSettings = BillingSettings
TrainingResourceSettings = TrainingBillingSettings
