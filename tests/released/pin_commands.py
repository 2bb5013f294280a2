"""Describes the commands' flags, from the parsers that `python -m PACKAGE` builds.

Flags are compared by their exact spelling. argparse would take a removed `--store` as short for `--store-size`.
"""

import argparse
import contextlib
import io
import os
import runpy
import sys
from unittest import mock

_COMMANDS = {"samebits": "samebits_server", "samebits-template": "samebits_chat_templates"}
_VALUE_COUNTS = {None: [1], "?": [0, 1], "+": [1, 2], "*": [0, 1, 2]}
_SAMPLE_VALUES = ("1", "0.5", "4G", "512MiB", "2030-01-31")


def describe_commands():
    return {name: describe_parser(_parser(package)) for name, package in _COMMANDS.items()}


def _parser(package):
    parse = argparse.ArgumentParser.parse_known_args
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=parse) as spy,
        mock.patch.object(sys, "argv", [package, "--help"]),
        mock.patch.dict(os.environ, SAMEBITS_API_KEY="$SAMEBITS_API_KEY", SAMEBITS_STORE="$SAMEBITS_STORE"),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.suppress(SystemExit),
    ):
        runpy.run_module(package, run_name="__main__")
    return spy.call_args.args[0]


def describe_parser(parser):
    found = {"abbreviations": parser.allow_abbrev, "commands": {}, "flags": {}, "required": [], "parameters": []}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            found["commands"] = {name: describe_parser(inner) for name, inner in action.choices.items()}
        elif action.option_strings:
            found["flags"] |= dict.fromkeys(action.option_strings, _describe_flag(action))
            found["required"] += action.option_strings[:1] if action.required else []
        else:
            default = [] if action.required else [repr(action.default)]
            found["parameters"].append([action.metavar or action.dest, "positional only", *default])
    return found


def _describe_flag(action):
    found = {"value counts": _VALUE_COUNTS.get(action.nargs, [action.nargs])}
    if action.nargs != 0:
        found["default"] = str(action.default) if action.nargs != "+" else list(action.default or ())
    if isinstance(action, argparse._AppendAction):
        found["repeats"] = True
    if action.choices is not None:
        found["choices"] = list(action.choices)
    elif action.nargs != 0:
        found["accepts"] = [text for text in _SAMPLE_VALUES if _accepts(action, text)]
    return found


def _accepts(action, text):
    try:
        (action.type or str)(text)
    except (ValueError, argparse.ArgumentTypeError):
        return False
    return True
