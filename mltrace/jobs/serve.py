"""The serve job: one replica of a server, and the client that loads it."""

import functools
import json
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mltrace.errors import UsageError
from mltrace.jobs import common, ncu_profiler, run
from mltrace.jobs.common import JobConfig, NcuConfig, text_of
from mltrace.probes import ncu, nvml, ports, visible
from mltrace.probes.visible import Selection
from mltrace.process.command import Command, Stop
from mltrace.record.model import Hints
from mltrace.record.rundir import OUT
from mltrace.runner.plan import Plan, Service

_WORKLOADS = Path(__file__).parents[1] / "workloads"
_BUILT_IN_SERVER, _DRIVER = _WORKLOADS / "attention_server.py", _WORKLOADS / "driver.py"
_BUILT_IN_KERNEL = "pytorch_flash::flash_fwd_kernel"
DRIVER_APIS = ("attention", "completions", "chat", "video")
DRIVER_ARGS = (
    "model",
    "prompt",
    "max_tokens",
    "tokens",
    "warmup",
    "requests",
    "concurrency",
    "body",
    "api_key",
    "timeout_s",
)
_DRIVER_COUNTS = {"warmup": 0, "requests": 1, "concurrency": 1, "max_tokens": 1}
# The driver keeps a record of every request, and has a thread for each one in flight.
_DRIVER_LIMITS = {"requests": 1_000_000, "concurrency": 10_000}
_MAX_PORT = 65535


@dataclass
class ServerConfig:
    command: Any
    host: str
    health: str
    start_timeout_s: float
    port_span: int


@dataclass
class ClientConfig:
    command: Any
    api: str | None
    args: dict[str, Any]
    env: dict[str, Any]
    timeout_s: float | None


@dataclass
class ServeConfig(JobConfig):
    server: ServerConfig
    client: ClientConfig
    replicas: Any
    replica: int
    first_gpu: int
    scenario: str | None
    ports: dict[str, int]
    port_stride: int


def _gpus(config: ServeConfig) -> Selection:
    """A count is of each replica, and the replicas take the visible GPUs in turn."""
    shares = config.gpus is None and (config.replicas > 1 or config.server.command is None)
    if not (shares or (type(config.gpus) is int and config.gpus > 0)):
        return common.choose_gpus(config)
    machine, env = nvml.inventory(), common.environment(config)
    available, count = len(visible.named(machine, env)), config.gpus or 1
    if shares and not available:
        return visible.select(machine, env, None)
    if config.first_gpu + count > available > 0:
        raise UsageError(
            f"{config.replicas} replicas need more GPUs than the "
            f"{available} visible. Lower replicas or gpus, or share one: gpus=[0]."
        )
    return visible.select(machine, env, count, skip=config.first_gpu)


def _ports(config: ServeConfig) -> dict[int, str]:
    if "http" not in config.ports:
        raise UsageError("ports.http is missing. Give the server's port.")
    if config.server.port_span > _MAX_PORT:
        raise UsageError(f"server.port_span is more than all {_MAX_PORT} ports. Lower it.")
    named = [(port, f"ports.{name}") for name, port in config.ports.items()]
    named += [
        (config.ports["http"] + n, f"ports.http+{n}") for n in range(1, config.server.port_span)
    ]
    for port, key in named:
        if not 0 < port <= _MAX_PORT:
            raise UsageError(f"{key}={port} is not a port. Give 1 to {_MAX_PORT}.")
    if len(dict(named)) < len(named):
        raise UsageError(f"The server's ports {[port for port, _ in named]} clash. Change ports.*.")
    return dict(named)


def _client(config: ServeConfig, url: str, gpus: Selection) -> Command:
    client = config.client
    argv = common.words(client.command, "client.command")
    if argv:
        argv, _ = run.resolve(config, argv)
    else:
        api = client.api or ("completions" if config.server.command else "attention")
        if api not in DRIVER_APIS:
            raise UsageError(f"client.api={api} is unknown. Choose from {', '.join(DRIVER_APIS)}.")
        if unknown := client.args.keys() - DRIVER_ARGS:
            raise UsageError(
                f"The built-in client has no client.args.{min(unknown)}. Choose from "
                f"{', '.join(DRIVER_ARGS)}, or give your own client.command."
            )
        for name, least in _DRIVER_COUNTS.items():
            text = text_of(client.args.get(name) if client.args.get(name) is not None else least)
            if not (text.isdecimal() and int(text) >= least):
                raise UsageError(f"client.args.{name}={text} makes no sense. Give {least} or more.")
            if int(text) > _DRIVER_LIMITS.get(name, math.inf):
                raise UsageError(
                    f"client.args.{name}={text} is over the built-in client's limit of "
                    f"{_DRIVER_LIMITS[name]:,}. Lower it, or give a benchmark as client.command."
                )
        argv = [common.interpreter(config), str(_DRIVER), "--api", api, "--url", url, "--out", OUT]
    args = dict(client.args)
    if not client.command and isinstance(args.get("body"), dict):
        args["body"] = json.dumps(args["body"])
    own = replace(config, env=config.env | client.env)
    command = common.command(own, argv + common.flags(args), gpus)
    return replace(command, timeout_s=client.timeout_s, stop=Stop())


def _profiler(config: ServeConfig, gpus: Selection) -> NcuConfig | None:
    chosen = ncu_profiler.chosen(config)
    if config.server.command or config.profiler is None:
        return chosen
    if gpus.gpus and ncu.find(config.profiler.path, common.environment(config).get("PATH")):
        chosen = config.profiler
    if chosen and not chosen.kernel and not (chosen.survey and chosen.grid is None):
        return replace(chosen, kernel=_BUILT_IN_KERNEL)
    return chosen


def plan(config: ServeConfig) -> Plan:
    common.check(config)
    server = config.server
    common.require_positive(
        **{
            "server.start_timeout_s": server.start_timeout_s,
            "client.timeout_s": config.client.timeout_s,
        }
    )
    cwd, gpus, own_ports = common.working_dir(config), _gpus(config), _ports(config)
    argv = common.words(server.command, "server.command")
    if not argv:
        argv = [common.torch_interpreter(config), str(_BUILT_IN_SERVER)]
        argv += ["--host", server.host, "--port", str(config.ports["http"])]
    argv, program = run.resolve(config, argv)
    script = run.script_in(argv, program, cwd)
    url = ports.url(server.host, config.ports["http"])
    serving = Plan(
        kind="serve",
        default_name=config.scenario or (script or Path(program)).stem,
        command=common.command(config, argv + common.flags(config.args), gpus),
        service=Service(
            health_url=f"{url}/{server.health.lstrip('/')}",
            start_timeout_s=server.start_timeout_s,
            ports=own_ports,
            client=_client(config, url, gpus),
        ),
        gpus=gpus,
        hints=Hints(config.patterns, gpus_assigned=config.gpus is not None or config.replicas > 1),
        telemetry_hz=config.telemetry.hz,
        allow=common.allowed(config),
        checks=(functools.partial(ports.require_free, server.host, own_ports),),
        python=run.python_of(config, program),
        script=script,
        code_dir=script.parent if script and server.command else cwd,
    )
    return ncu_profiler.wrap(serving, config, _profiler(config, gpus))
