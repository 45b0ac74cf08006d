"""Make the pages of the manual that come from declarations. `scripts/reference` writes them."""

import argparse
import json
import re
from pathlib import Path

import msgspec
from msgspec import inspect

from haizen.cli.commands import GROUPS
from haizen.cli.flags import forms_of, span_of
from haizen.cli.limits import LIMIT_SETTINGS
from haizen.cli.parser import as_a_sentence, command_parser
from haizen.core.model_spec import AUTOTUNE, COMPILING, PROGRAM, RUNNING, SETTINGS, WORKERS, keys_in
from haizen.core.setting_fields import settings_in
from haizen.core.specs import Declaration, Version
from haizen.protocols.native.front.management import config_schema

DOCS = Path(__file__).parents[2] / "docs"
NOTE = (
    "<!-- `scripts/reference` writes this page from the source. Edit the declarations, and not the page. -->"
)
MODEL_GROUPS = (COMPILING, RUNNING, WORKERS, AUTOTUNE, PROGRAM)


def capitalised(text):
    return text[:1].upper() + text[1:]


def anchor(title):
    return re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")


def table(titles, rows):
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def prose(help):
    """Flags are set as code, and a help text that is only a default becomes a sentence."""
    text = re.sub(r"^\(default: (.*)\)$", r"Default: \1", help)
    text = re.sub(r"(?<![`\w])--[a-z][a-z-]+", r"`\g<0>`", text)
    return text if re.match(r"\w+[:\d]|json\b", text) else capitalised(text)


def spelling(action):
    value = action.metavar or ("|".join(action.choices) if action.choices else action.dest.upper())
    names = ", ".join(f"`{each}`" for each in action.option_strings[:-1])
    words = [*action.option_strings[-1:], *[value] * (action.nargs != 0)]
    return f"{names}{', ' * bool(names)}`{' '.join(words)}`"


def command_sections(parser, level):
    summary, examples, _ = parser.opening.split("\n\n")
    usage = " ".join(parser.format_usage().split()[1:])
    yield f"{'#' * level} {parser.prog}"
    yield f"{summary} The form is `{usage}`."
    yield "```console\n" + "\n".join(map(str.strip, examples.splitlines())) + "\n```"
    if parser.epilog:
        yield parser.epilog
    tables, shared, inner = {}, [], []
    for group in parser._action_groups:
        actions = [each for each in group._group_actions if each.dest != "help"]
        if actions and isinstance(actions[0], argparse._SubParsersAction):
            inner += actions[0].choices.values()
        elif group.title in MODEL_GROUPS or group.title == "limits":
            flags = ", ".join(f"`{flag}`" for each in actions for flag in each.option_strings)
            shared.append([f"[{capitalised(group.title)}](settings.md#{anchor(group.title)})", flags])
        elif actions:
            title = (
                "Argument" if group in (parser._positionals, parser._optionals) else capitalised(group.title)
            )
            rows = [[spelling(each), prose(each.help % vars(each))] for each in actions]
            tables.setdefault(title, []).extend(rows)
    yield from (table([title, "Meaning"], rows) for title, rows in tables.items())
    if shared:
        yield table(["Settings", "Flags"], shared)
    for each in inner:
        yield from command_sections(each, level + 1)


def commands_page():
    yield from ("# Commands", NOTE)
    yield (
        "`haizen COMMAND --help` prints the same. "
        "The flags that several commands share are described under [Settings](settings.md)."
    )
    rows = (
        [f"[`{name}`](#haizen-{name})", as_a_sentence(command.summary)]
        for group in GROUPS.values()
        for name, command in group.items()
    )
    yield table(["Command", "Job"], rows)
    for title, group in GROUPS.items():
        yield f"## {capitalised(title)}"
        for name in group:
            yield from command_sections(command_parser(name), 3)


def values(kind):
    match kind:
        case inspect.BoolType():
            return "`true` or `false`"
        case inspect.LiteralType():
            return " or ".join(f"`{each}`" for each in kind.values)
        case inspect.IntType() | inspect.FloatType():
            return span_of(kind).replace("1e+06", "1,000,000")
        case inspect.VarTupleType():
            return f"a list, each {values(kind.item_type)}"
        case inspect.TupleType():
            return f"a list of {len(kind.item_types)}, each {values(kind.item_types[0])}"
        case inspect.DictType():
            return f"names, each with {values(kind.value_type)}"
        case inspect.StructType():
            return "a mapping"
    return "text"


def settings_table(settings, with_keys=True):
    rows = []
    for each in settings:
        flags = ", ".join(f"`{flag}`" for flag in each.flag.split())
        takes = capitalised(", or ".join(map(values, forms_of(each))))
        takes = "" if each.default is False and not with_keys else takes
        default = prose(each.default_text) or ("Off" if each.default is False else "")
        rows.append([*[f"`{each.key}`"] * with_keys, flags, takes, default, prose(each.help)])
    return table([*["Key"] * with_keys, "Flag", "Takes", "Default", "Meaning"], rows)


def added_by(kind):
    return [each for key, each in settings_in(kind).items() if key not in SETTINGS]


def settings_page():
    yield from ("# Settings", NOTE)
    yield (
        "A model's setting has one key. "
        "It is the same in `haizen.yaml`, a pipeline's step, a group file's model, "
        "the body of a request to `/api/v1` and the keywords of `Client.deploy`. "
        "[The JSON Schema](../haizen.schema.json) of `haizen.yaml` is also at `/api/v1/schema`."
    )
    yield (
        "```yaml\nendpoints:\n  photos:\n    source: hf:timm/resnet50.a1_in1k\n    samples: photos/\n"
        "    batch_sizes: [1, 4]\n    max_workers: 2\n```"
    )
    yield (
        "```console\n$ haizen deploy photos=hf:timm/resnet50.a1_in1k "
        "--samples photos/ --batch-sizes 1,4 --max-workers 2\n```"
    )
    yield (
        "A flag takes a list with commas, and is repeated for each name of a mapping. "
        "A model's switch that is not Off by default also has a form with `--no-`. "
        "Paths in a file start from that file's folder. "
        "A bad setting in a file is reported with its key and its line."
    )
    yield from ("## The model", settings_table(SETTINGS[key] for key in keys_in("")))
    for group in MODEL_GROUPS:
        yield from (f"## {capitalised(group)}", settings_table(SETTINGS[key] for key in keys_in(group)))
        if group == COMPILING:
            others = ", ".join(f"`{key}`" for key in keys_in(group) if not SETTINGS[key].affects_bundle)
            yield f"All but {others} affect the bundle, so a change to one compiles the model again."
    yield from ("## A version's traffic", "Shares are percentages.", settings_table(added_by(Version)))
    yield from ("## An endpoint", settings_table(added_by(Declaration)))
    yield from ("## Limits", "These are flags of `haizen serve`, and hold for all its models.")
    yield settings_table(LIMIT_SETTINGS.values(), with_keys=False)


def pages():
    """Returns each file's path and what it should hold."""
    return {
        DOCS / "reference/commands.md": "\n\n".join(commands_page()) + "\n",
        DOCS / "reference/settings.md": "\n\n".join(settings_page()) + "\n",
        DOCS / "haizen.schema.json": json.dumps(json.loads(msgspec.json.encode(config_schema())), indent=2)
        + "\n",
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
