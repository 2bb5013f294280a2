"""The `samebits-template` command.

It exits with 0 when all is well, 1 when it found a break or a difference, and 2 when it could not do its work.
"""

import argparse
import datetime
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from .._errors import LoadError
from .._loading import read_model
from .._template import ChatTemplate, RenderOptions
from . import check, parity
from .inputs import CommandError, Request, read_requests
from .samples import sample_requests

_MODEL_HELP = "a hub name, a folder or a GGUF file"
_REQUESTS_HELP = "JSON or JSON Lines, in OpenAI's or Anthropic's shape; - for standard input"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return 0 if arguments.command(arguments) else 1
    except (CommandError, LoadError) as error:
        print(f"samebits-template: {error}", file=sys.stderr)
        return 2


def _parser() -> argparse.ArgumentParser:
    defaults = RenderOptions()
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--revision", help="a branch, tag or commit, for a model on the hub")
    common.add_argument("--template", type=Path, metavar="FILE", help="use this template instead of the model's own")
    common.add_argument("--inline-system", choices=("in-place", "hoist"), default=defaults.inline_system)
    common.add_argument(
        "--date", type=datetime.date.fromisoformat, default=defaults.date, help="for templates that show the date"
    )
    common.add_argument("--api", choices=("chat", "messages", "responses"), help="default: told from each request")
    parser = argparse.ArgumentParser(prog="samebits-template", description="See what a chat template does to requests.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    render = commands.add_parser("render", parents=[common], help="print each request's text, token ids and anchors")
    render.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    render.add_argument("requests", metavar="REQUEST", help=_REQUESTS_HELP)
    render.set_defaults(command=_render)

    checking = commands.add_parser("check", parents=[common], help="is each turn a token prefix of the next?")
    checking.add_argument("model", metavar="MODEL", help=_MODEL_HELP)
    checking.add_argument("requests", metavar="REQUESTS", nargs="?", help=f"{_REQUESTS_HELP}; default: built in")
    checking.add_argument("--table", type=Path, nargs="+", metavar="FILE", help="compare these templates in a table")
    checking.set_defaults(command=_check)

    compare = commands.add_parser("parity", parents=[common], help="do two models or servers tokenise alike?")
    compare.add_argument("first", metavar="A", help=f"{_MODEL_HELP}, or a server's URL")
    compare.add_argument("second", metavar="B", help="likewise")
    compare.add_argument("requests", metavar="REQUESTS", nargs="?", help=f"{_REQUESTS_HELP}; default: built in")
    compare.add_argument("--template-b", type=Path, metavar="FILE", help="as --template, for B alone")
    compare.add_argument("--revision-b", metavar="REVISION", help="as --revision, for B alone")
    compare.set_defaults(command=_parity)
    return parser


def _options(arguments: argparse.Namespace) -> RenderOptions:
    return RenderOptions(arguments.inline_system, arguments.date)


def _load(model: str, revision: str | None, template: Path | None, arguments: argparse.Namespace) -> ChatTemplate:
    return ChatTemplate.load(model, revision=revision, template=template, options=_options(arguments))


def _requests(arguments: argparse.Namespace) -> list[Request]:
    return sample_requests() if arguments.requests is None else read_requests(arguments.requests, arguments.api)


def _render(arguments: argparse.Namespace) -> bool:
    requests = _requests(arguments)
    template = _load(arguments.model, arguments.revision, arguments.template, arguments)
    for prompt in [request.rendered(template) for request in requests]:
        named = {"head_end": prompt.head_end, "loop_start": prompt.loop_start, "fork": prompt.fork}
        anchors = sorted({position for position in named.values() if position is not None})
        print(json.dumps({"text": prompt.text, "token_ids": prompt.token_ids, "anchors": anchors, **named}))
    return True


def _check(arguments: argparse.Namespace) -> bool:
    conversations = check.conversations(_requests(arguments))
    if arguments.table:
        files, options = read_model(arguments.model, arguments.revision), _options(arguments)
        templates = ((path.stem, ChatTemplate(files.with_template(path), options)) for path in arguments.table)
        return check.print_table(templates, conversations)
    return check.print_report(_load(arguments.model, arguments.revision, arguments.template, arguments), conversations)


def _parity(arguments: argparse.Namespace) -> bool:
    def side(name: str, revision: str | None, template: Path | None) -> parity.Side:
        if name.startswith(("http://", "https://")):
            return parity.Server(name)
        return parity.Model(_load(name, revision, template, arguments))

    requests = _requests(arguments)
    first = side(arguments.first, arguments.revision, arguments.template)
    second = side(
        arguments.second, arguments.revision_b or arguments.revision, arguments.template_b or arguments.template
    )
    return parity.print_report(first, second, requests)
