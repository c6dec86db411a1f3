"""The plug-ins, and what they add to a stage. No other general module names one.

A plug-in is an environment that goes around the task's reward, and may cost money.
"""

from workers.envs.judge.settings import without_addresses as without_addresses
from workers.envs.router.account import Account
from workers.envs.router.plugin import BillingSettings, Router, RouterField, TrainingBillingSettings

Plugin = Router
PLUGINS = (Router,)
PluginSettings = RouterField
"""The plug-ins' fields of `--env`."""

# One account serves every plug-in and judge that calls a model, so that a stage has one ledger and one limit.
Resources = Account
"""What the environments of one stage share, such as clients and a budget. It opens and closes with the stage."""
ResourceSettings = BillingSettings
TrainingResourceSettings = TrainingBillingSettings
