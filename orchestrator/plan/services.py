"""Ties a stage to the services that it names, and unties it from an optional one."""

from collections.abc import Collection
from dataclasses import replace

from orchestrator.errors import UsageError
from orchestrator.plan.stage import ServiceSpec, StageSpec
from orchestrator.plan.symbols import as_written, symbol, symbols_in

_ONLY_IN_SERVICES = ("port", "host")
_ONLY_IN_STAGES = ("service", "trials", "sweep_dir")


def refuse_misplaced_symbols(spec: StageSpec, symbols: set[tuple[str, str]]) -> None:
    is_service = isinstance(spec, ServiceSpec)
    for kind, name in sorted(symbols):
        if kind in (_ONLY_IN_STAGES if is_service else _ONLY_IN_SERVICES):
            whose = "a stage" if is_service else "a service"
            raise UsageError(f"{spec.place}: only {whose} can use {as_written(kind, name)}.")
    for kind, name in symbols_in([spec.inputs, spec.outputs, spec.metrics, spec.result]):
        if kind in ("service", *_ONLY_IN_SERVICES):
            raise UsageError(f"{spec.place}: {as_written(kind, name)} is no path. It belongs in cmd, args or env.")
    if is_service and ("port", "") not in symbols:
        raise UsageError(f"{spec.place}: it must listen on ${{port:}}. Pass that in its cmd, args or env.")


def with_services(stage: StageSpec, services: tuple[ServiceSpec, ...]) -> StageSpec:
    """Both are wired. The stage takes on what its services need and read, so that its key covers theirs."""
    stage = replace(stage, services=services)
    for service in services:
        if service.optional and ("service", service.name) in without_services(stage, [service.name]).symbols():
            raise UsageError(
                f"{stage.place}: {service.name} is optional, so {as_written('service', service.name)} must be the "
                "whole value of an unkeyed name in args or env, which can then be left out."
            )
        if service.local and not service.optional and stage.resources.nodes > 1:
            raise UsageError(
                f"{stage.place}: it runs on {stage.resources.nodes} nodes, but {service.name} is local to one. "
                f"Take out {service.place}.local, and have it listen on ${{host:}}."
            )
    if stage.resources.nodes > 1:
        stage = without_services(stage, [service.name for service in services if service.local])
        services = stage.services
    keyed = stage.keyed_services()
    needs = tuple(dict.fromkeys([*stage.needs, *(need for service in services for need in service.needs)]))
    return replace(
        stage,
        needs=needs,
        unkeyed_needs=tuple(need for need in needs if all(need not in spec.needs for spec in (stage, *keyed))),
        inputs=tuple(dict.fromkeys([*stage.inputs, *(path for service in keyed for path in service.inputs)])),
        scripts=tuple(dict.fromkeys([*stage.scripts, *(path for service in keyed for path in service.scripts)])),
        uses={need: globs for need, globs in stage.uses.items() if all(need not in s.needs for s in keyed)},
    )


def without_services(stage: StageSpec, names: Collection[str]) -> StageSpec:
    """Its key stays the same."""
    addresses = [symbol("service", name) for name in names]

    def is_dropped(name: str, value: object) -> bool:
        return name in stage.unkeyed and value in addresses

    return replace(
        stage,
        args={name: None if is_dropped(name, value) else value for name, value in stage.args.items()},
        env={name: value for name, value in stage.env.items() if not is_dropped(name, value)},
        services=tuple(service for service in stage.services if service.name not in names),
    )
