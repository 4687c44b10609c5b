"""The serve job: one replica of a server, and the client that sends it requests."""

import functools
import json
import re
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import urlsplit

from mltrace.errors import UsageError
from mltrace.features.serving.load import config as load
from mltrace.features.serving.load.config import LoadConfig, SloConfig
from mltrace.features.serving.replica import ClientSuspension, Service, show_log_of_failure
from mltrace.jobs import context, programs, values
from mltrace.jobs.common import JobConfig
from mltrace.jobs.kinds import Kind
from mltrace.jobs.values import MAX_PORT, text_of
from mltrace.probes import nvml, ports, visible
from mltrace.probes.visible import Selection
from mltrace.process.command import Command, Stop
from mltrace.process.supervised import helper_command, helper_environment
from mltrace.record.model import Hints
from mltrace.record.rundir import OUT
from mltrace.runner.plan import Plan, Ports

_BUILT_IN_SERVER = programs.WORKLOADS / "attention_server.py"
_BUILT_IN_KERNEL = "pytorch_flash::flash_fwd_kernel"
_CLIENT_APIS = ("attention", "completions", "chat", "video")
# The built-in client's args that are counts, each with its lowest value.
_CLIENT_COUNTS = {"max_tokens": 1, "warmup": 0, "requests": 1, "concurrency": 1}
_CLIENT_ARGS = ("model", "prompt", "tokens", *_CLIENT_COUNTS, "body", "api_key", "timeout_s")
# The built-in client keeps a record of every request, and has a thread for each one in flight.
_CLIENT_LIMITS = {"requests": 1_000_000, "concurrency": load.MAX_CONCURRENCY}
_SERVER_URL = re.compile(r"https?://([\w.-]+|\[[\da-fA-F:]+\])(:(?P<port>\d+))?(/[^?#\s]*)?")


@dataclass
class ServerConfig:
    command: Any
    url: str | None
    host: str
    health: str
    metrics: str | None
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
    load: LoadConfig
    slo: SloConfig
    replicas: Any
    replica: int
    first_gpu: int
    scenario: str | None
    ports: dict[str, int]
    port_stride: int


def _replica_gpus(config: ServeConfig) -> Selection:
    """Return this replica's GPUs. A count is per replica; the replicas take GPUs in turn."""
    has_count = type(config.gpus) is int and config.gpus > 0
    takes_one = config.gpus is None and (config.replicas > 1 or config.server.command is None)
    if not (has_count or takes_one):
        return context.choose_gpus(config)
    env = context.environment(config)
    available = len(visible.entries_by_gpu(nvml.inventory(), env))
    if takes_one and not available:
        return context.choose_gpus(config)
    count = config.gpus or 1
    if available and config.first_gpu + count > available:
        raise UsageError(
            f"{config.replicas} replicas need more GPUs than the "
            f"{available} visible. Lower replicas or gpus, or share one: gpus=[0]."
        )
    return visible.select(nvml.inventory(), env, count, skip=config.first_gpu)


def _server_ports(config: ServeConfig) -> dict[int, str]:
    """Return each port that the server takes, with the config key that sets it."""
    if "http" not in config.ports:
        raise UsageError("ports.http is missing. Give the server's port.")
    if config.server.port_span > MAX_PORT:
        raise UsageError(f"server.port_span is more than all {MAX_PORT} ports. Lower it.")
    by_key = {f"ports.{name}": port for name, port in config.ports.items()}
    for offset in range(1, config.server.port_span):
        by_key[f"ports.http+{offset}"] = config.ports["http"] + offset
    for key, port in by_key.items():
        values.require_port(key, port)
    by_port = {port: key for key, port in by_key.items()}
    if len(by_port) < len(by_key):
        raise UsageError(f"The server's ports {list(by_key.values())} clash. Change ports.*.")
    return by_port


def _check_built_in_client_arg(name: str, value: object) -> None:
    if name not in _CLIENT_ARGS:
        raise UsageError(
            f"The built-in client has no client.args.{name}. Choose from "
            f"{', '.join(_CLIENT_ARGS)}, or give your own client.command."
        )
    if name not in _CLIENT_COUNTS or value is None:
        return
    text, lowest = text_of(value), _CLIENT_COUNTS[name]
    if not text.isdecimal() or int(text) < lowest:
        raise UsageError(f"client.args.{name}={text} makes no sense. Give {lowest} or more.")
    if name in _CLIENT_LIMITS and int(text) > _CLIENT_LIMITS[name]:
        raise UsageError(
            f"client.args.{name}={text} is over the built-in client's limit of "
            f"{_CLIENT_LIMITS[name]:,}. Lower it, or give a benchmark as client.command."
        )


def _driver_args(config: ServeConfig, url: str) -> dict[str, Any]:
    """Check the built-in client's args, and return them with those that mltrace adds."""
    args, has_server = dict(config.client.args), config.server.command or config.server.url
    api = config.client.api or ("completions" if has_server else "attention")
    values.require_choice("client.api", api, _CLIENT_APIS)
    for name, value in args.items():
        _check_built_in_client_arg(name, value)
    if isinstance(args.get("body"), dict):
        args["body"] = json.dumps(args["body"])
    return {"api": api, "url": url, "out": OUT} | args


def _client_command(config: ServeConfig, url: str, gpus: Selection, has_stages: bool) -> Command:
    client = config.client
    env = config.env | client.env
    argv = values.words(client.command, "client.command")
    if argv and has_stages:
        raise UsageError("Stages send their own requests. Remove client.command, or load and slo.")
    if argv:
        argv = programs.resolve(config, argv)[0] + values.flags(client.args)
    else:
        argv, args = helper_command("features.serving.load.driver"), _driver_args(config, url)
        env["PYTHONPATH"] = helper_environment().get("PYTHONPATH")
        # Other users of the machine can read a command line.
        if (api_key := args.pop("api_key", None)) is not None:
            env["SERVER_API_KEY"] = api_key
        if has_stages:
            stages = load.settings(
                config, config.load, config.slo, argv, args, config.server.metrics
            )
            argv = [*helper_command("features.serving.load.stages"), stages.to_json(), OUT]
        else:
            argv += values.flags(args)
    command = context.command(replace(config, env=env), argv, gpus)
    # The keys timeout_s and stop.* are the server's.
    return replace(command, timeout_s=client.timeout_s, stop=Stop())


def _api_key(config: ServeConfig) -> str | None:
    variables = context.environment(config) | config.client.env
    keys = (config.client.args.get("api_key"), variables.get("SERVER_API_KEY"))
    return next((text_of(key) for key in keys if key is not None), None)


def _one_batch_flags(client: ClientConfig) -> tuple[str, ...]:
    requests = text_of(client.args.get("concurrency") or 1)
    return () if client.command else ("--warmup=0", f"--requests={requests}")


def _require_no_profiler(config: ServeConfig, key: str, advice: str) -> None:
    if config.profiler and config.profiler.is_asked_for():
        raise UsageError(f"A profiler cannot be combined with {key}. {advice}")


def _base_url(given: str) -> str:
    """Return `server.url` without the /v1 that OpenAI's clients want at its end."""
    match = _SERVER_URL.fullmatch(given)
    if not match or int(match["port"] or 1) > MAX_PORT:
        # The message does not repeat the URL, which may hold a password.
        raise UsageError(
            "server.url is not valid. Give http://HOST:PORT or https://HOST, with no password and "
            "no query. Put an API key in the variable SERVER_API_KEY."
        )
    return given.rstrip("/").removesuffix("/v1")


def _plan_for_running_server(config: ServeConfig, url: str, has_stages: bool) -> Plan:
    """Plan a job whose server is not mltrace's to start or stop. Its command is the client."""
    if config.server.command or config.args:
        raise UsageError(
            "server.url names a running server, which server.command and args cannot change. "
            "Remove them, or server.url."
        )
    if type(config.gpus) is int and config.gpus > 0:
        raise UsageError("With server.url, name the server's GPUs by their ids: gpus=[0,1].")
    _require_no_profiler(config, "server.url", "Have mltrace start the server: server.command.")
    gpus = context.choose_gpus(replace(config, gpus=config.gpus or 0))
    client = _client_command(config, url, gpus, has_stages)
    return Plan(
        default_name=config.scenario or urlsplit(url).netloc,
        command=replace(client, timeout_s=config.timeout_s or client.timeout_s),
        gpus=gpus,
        hints=Hints(config.patterns, gpus_assigned=True),
        python=programs.interpreter(config),
        script=None,
        code_dir=client.cwd,
        checks=(functools.partial(ports.require_listening, url),),
        watchers=(lambda live: ClientSuspension(live.job),),
    )


def plan(config: ServeConfig) -> Plan:
    server = config.server
    values.require_positive("server.start_timeout_s", server.start_timeout_s)
    values.require_positive("client.timeout_s", config.client.timeout_s)
    has_stages = load.has_stages(config.load, config.slo)
    if has_stages:
        _require_no_profiler(config, "stages", "Profile one load with client.args.concurrency.")
    if server.url is not None:
        return _plan_for_running_server(config, _base_url(server.url), has_stages)
    gpus = _replica_gpus(config)
    server_ports = _server_ports(config)
    hints = Hints(config.patterns, gpus_assigned=config.gpus is not None or config.replicas > 1)
    argv = values.words(server.command, "server.command")
    is_built_in = not argv
    if argv:
        serving = programs.plan_command(config, argv, gpus, hints)
    else:
        argv = [programs.torch_interpreter(config), str(_BUILT_IN_SERVER)]
        argv += ["--host", server.host, "--port", str(config.ports["http"])]
        serving = programs.plan_command(config, argv, gpus, hints)
        # The built-in script is not the user's code, so it does not say where their repository is.
        serving = replace(serving, code_dir=serving.command.cwd)
    url = ports.url(server.host, config.ports["http"])
    service = Service(
        health_url=f"{url}/{server.health.lstrip('/')}",
        start_timeout_s=server.start_timeout_s,
        has_stages=has_stages,
        default_kernel=_BUILT_IN_KERNEL if is_built_in and not has_stages else None,
        one_batch_flags=_one_batch_flags(config.client),
        traces_whole_requests=config.client.api == "video",
        api_key=_api_key(config),
    )
    return replace(
        serving,
        default_name=config.scenario
        or serving.default_name.removesuffix(".py").removesuffix(".sh"),
        further_commands=(_client_command(config, url, gpus, has_stages),),
        ports=Ports(server.host, server_ports, config.port_stride),
        may_idle=True,
        echoes=False,
        checks=(functools.partial(ports.require_free, server.host, server_ports),),
        drive=service,
        epilogues=(show_log_of_failure,),
    )


KINDS = [
    Kind(
        "serve",
        ServeConfig,
        plan,
        summary="run servers and their clients, with or without ncu",
        description="Start replicas of a server, run a client against each, and stop them.",
    )
]
