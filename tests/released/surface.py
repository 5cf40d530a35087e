"""Describe the public surface as facts: a dict from a name to a line of text.

An addition only adds facts. A removal, a new default or a new required argument changes one.
"""

import argparse
import contextlib
import inspect
import io
import json
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import onnx

import ipu_bridge
from ipu_bridge.cli import main
from tests.released.checkpoints import onnx_momentum
from tests.serving.running import Server
from tests.support import normal, parse

FILE = Path(__file__).with_name("surface.json")
SOURCE = parse("g (float[2,3] x) => (float[2,4] y) { y = MatMul(x, w) }", w=normal(3, 4))
PRESENT = "present"
# Only `compile` and `load` can make the arguments of this constructor.
NOT_CONSTRUCTED_BY_USERS = {"Model"}


def parameters(owner, function):
    facts, required = {}, []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            facts[f"{owner}({parameter.kind.description})"] = PRESENT
            continue
        text = parameter.kind.description
        if parameter.kind != parameter.KEYWORD_ONLY:
            text += f" at {position}"
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        else:
            text += f", default {parameter.default!r}"
        facts[f"{owner}({parameter.name})"] = text
    return facts | {f"{owner} requires": ", ".join(required)}


def members(owner, instance):
    """A property and an attribute count as the same, since a user reads both alike."""
    facts = {}
    inherited = dir(Exception) if isinstance(instance, Exception) else dir(())
    public = [name for name in dir(instance) if not name.startswith("_") and name not in inherited]
    special = [name for name in ("__call__", "__enter__", "__exit__") if hasattr(instance, name)]
    for name in (*public, *special):
        member = getattr(instance, name)
        facts[f"{owner}.{name}"] = "method" if inspect.isroutine(member) else "attribute"
        if inspect.isroutine(member):
            facts |= parameters(f"{owner}.{name}", member)
    for position, name in enumerate(getattr(instance, "_fields", ())):
        facts[f"{owner}[{position}]"] = name
    return facts


def keys(owner, data):
    """The path of every key in a JSON value. The items of a list share a path."""
    facts = {}
    if isinstance(data, dict):
        for key, value in data.items():
            facts |= {f"{owner}.{key}": PRESENT} | keys(f"{owner}.{key}", value)
    elif isinstance(data, list | tuple):
        for item in data:
            facts |= keys(f"{owner}[]", item)
    return facts


def exported_names():
    facts = {"__version__": type(ipu_bridge.__version__).__name__}
    for prefix, module in (("", ipu_bridge), ("onnx_backend.", ipu_bridge.onnx_backend)):
        for name in module.__all__:
            found = getattr(module, name)
            facts[prefix + name] = "class" if inspect.isclass(found) else "function"
            if inspect.isclass(found) and issubclass(found, Exception):
                facts |= {f"{name} is a {base.__name__}": PRESENT for base in found.__mro__[1:-1]}
            elif name not in NOT_CONSTRUCTED_BY_USERS:
                facts |= parameters(prefix + name, found)
    return facts


def compile_error():
    try:
        ipu_bridge.compile(parse("g (float[2] x) => (float[2] y) { y = NoSuchOperator(x) }"))
    except ipu_bridge.CompileError as error:
        return error
    raise AssertionError("An unknown operator was compiled.")


def python_facts(folder):
    model, error = ipu_bridge.compile(SOURCE), compile_error()
    report = model.report()
    instances = {
        "Model": model,
        "Trainer": onnx_momentum()[0],
        "Signature": model.signature,
        "TensorSpec": model.signature.inputs[0],
        "Device": model.device,
        "Report": report,
        "Report.ipus[]": report.ipus[0],
        "Report.layers[]": report.layers[0],
        "Report.largest_tensors[]": report.largest_tensors[0],
        "CompileError": error,
        "CompileError.problems[]": error.problems[0],
        "RemoteError": ipu_bridge.RemoteError("refused"),
        "SGD": ipu_bridge.SGD(),
        "Adam": ipu_bridge.Adam(),
        "AdamW": ipu_bridge.AdamW(),
        "Preprocess": ipu_bridge.Preprocess(),
        "PreparedModel": ipu_bridge.onnx_backend.prepare(SOURCE),
    }
    facts = exported_names()
    for owner, instance in instances.items():
        facts |= members(owner, instance)
    facts |= keys("Report.to_json()", report.to_json())
    return facts | keys("Signature.to_json()", model.signature.to_json())


def command_parsers():
    """The parser of each command, caught as `main` prints its help."""
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        contextlib.suppress(SystemExit),
    ):
        main(["--help"])
    parser = print_help.call_args.args[0]
    return next(a.choices for a in parser._actions if isinstance(a, argparse._SubParsersAction))


def flag_facts(folder):
    facts = {}
    for command, parser in command_parsers().items():
        positionals = [action for action in parser._actions if not action.option_strings]
        flags = [action for action in parser._actions if action.option_strings]
        required = [action.option_strings[-1] for action in flags if action.required]
        facts[f"{command} requires"] = ", ".join(required)
        for action in parser._actions:
            count = "one" if action.nargs is None else action.nargs
            text = f"values: {count}, default {action.default!r}"
            if isinstance(action, argparse._AppendAction):
                text += ", repeatable"
            for flag in action.option_strings or [f"argument {positionals.index(action)}"]:
                facts[f"{command} {flag}"] = text
                facts |= {f"{command} {flag} {choice}": PRESENT for choice in action.choices or ()}
    return facts


def json_facts(folder):
    model, x = folder / "m.onnx", folder / "x.npy"
    onnx.save(SOURCE, model)
    free_batch = folder / "free_batch.onnx"
    onnx.save(parse("g (float[n,3] x) => (float[n,3] y) { y = Tanh(x) }"), free_batch)
    np.save(x, normal(2, 3))
    commands = {
        "run": [model, x],
        "compile": [model, "-o", folder / "m.ipub"],
        "convert": [model, "-o", folder / "converted.onnx"],
        "check": [model, x, "--tolerance", "1e-6"],  # fp16 misses it, so a fault is described
        "report": [free_batch, "--max-batch"],
        "devices": [],
    }
    facts = {}
    for command, words in commands.items():
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            facts[f"{command} exits with"] = str(main([command, *map(str, words), "--json"]))
        facts |= keys(f"{command} --json", json.loads(printed.getvalue()))
    return facts


def route_facts(server):
    tensor = {"name": "x", "shape": [2, 3], "datatype": "FP32", "data": [1.0] * 6}
    routes = dict.fromkeys(["/v2", "/v2/health/live", "/v2/health/ready", "/v2/models/missing"])
    for model in ("/v2/models/m", "/v2/models/m/versions/1"):
        routes |= {model: None, f"{model}/ready": None}
        routes[f"{model}/infer"] = {"id": "1", "inputs": [tensor]}
    facts = {}
    for path, body in routes.items():
        route = f"{'POST' if body else 'GET'} {path}"
        status, text = server.request(path, body)
        facts |= {route: str(status)} | keys(f"{route} ", json.loads(text))
    status, text = server.request("/metrics")
    metrics = re.findall(r"^# TYPE (ipu_bridge\S+) (\S+)", text, re.MULTILINE)
    return facts | {"GET /metrics": str(status)} | {f"metric {n}": kind for n, kind in metrics}


def server_facts(folder):
    onnx.save(SOURCE, folder / "m.onnx")
    command = [sys.executable, "-m", "ipu_bridge", "serve", folder / "m.onnx", "--port=0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            line = json.loads(process.stdout.readline())
            with ipu_bridge.connect(line["url"], "m") as remote:
                facts = keys("serve --json", line) | members("RemoteModel", remote)
            return facts | route_facts(Server(process, line["url"]))
        finally:
            process.kill()


# Each takes a folder for its files.
PARTS = {"python": python_facts, "flags": flag_facts, "json": json_facts, "server": server_facts}
