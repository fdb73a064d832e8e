"""The public API as a set of facts, one a line. `python -m tests.public_api` prints them.

After a release, write them to released_api.txt. A fact is worded so that growth leaves it true.
"""

import dataclasses
import inspect
import json
import re

from omegaconf import OmegaConf

import nemo_lite
from nemo_lite import losses, plugins
from nemo_lite.cli.arguments import build_parser
from nemo_lite.config.conf_folder import CONF_DIR
from nemo_lite.config.schema import Settings

# These classes also have Lightning's hooks and our own plumbing, which are not public.
PUBLIC_METHODS = {
    "GPTModule": ["from_config", "export_hf"],
    "DataModule": ["from_config"],
    "MegatronStrategy": ["from_config"],
}


def signature_facts(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    yield f"{name} requires {sorted(each.name for each in named if each.default is each.empty)}"
    for place, each in enumerate(parameters):
        yield f"{name} takes {each.replace(annotation=each.empty)}"
        if each.kind is each.POSITIONAL_OR_KEYWORD:
            yield f"{name} takes {each.name} at {place}"


def class_facts(name, kind):
    if issubclass(kind, Exception):
        return
    if kind.__name__ in PUBLIC_METHODS:
        members = PUBLIC_METHODS[kind.__name__]
    else:
        yield from signature_facts(name, kind)
        ours = [base for base in kind.__mro__ if base.__module__.startswith("nemo_lite")]
        members = {member for base in ours for member in vars(base) if not member.startswith("_")}
        if name.startswith("losses.") and name.endswith("Loss"):
            members &= {"forward", "needs_reference", "needs_prompt", "needs_kl"}
        elif name == "plugins.PeerAllReduce":
            members &= set(vars(plugins.AllReduce))
    for member in members:
        value = getattr(kind, member)
        if callable(value):
            yield from signature_facts(f"{name}.{member}", value)
        else:
            yield f"{name}.{member} is {'a property' if isinstance(value, property) else value}"


def python_facts():
    for module in (nemo_lite, losses, plugins):
        for member in module.__all__:
            name, value = f"{module.__name__.split('.')[-1]}.{member}", getattr(module, member)
            yield f"{name} exists"
            yield from (class_facts if isinstance(value, type) else signature_facts)(name, value)
    for field in dataclasses.fields(inspect.get_annotations(nemo_lite.train)["return"]):
        yield f"nemo_lite.train returns {field.name}"


def command_facts():
    for command, parser in build_parser()[1].items():
        required = [each.dest for each in parser._actions if each.required and not each.nargs]
        yield f"{command} requires {required}"
        for action in parser._actions:
            for flag in set(action.option_strings) - {"-h", "--help"}:
                yield f"{command} {flag} takes {'no' if action.nargs == 0 else 'a'} value"
                yield from (f"{command} {flag} can be {choice}" for choice in action.choices or ())


def accepted_values(schema):
    for member in schema.get("anyOf", ()):
        yield from accepted_values(member)
    yield from schema.get("enum", [schema[key] for key in ("const", "type") if key in schema][:1])


def config_facts():
    schema = Settings.model_json_schema()
    for name, field in schema["properties"].items():
        section = schema["$defs"][field["$ref"].split("/")[-1]]["properties"] if "$ref" in field else {}
        for key, each in ({f"{name}.{key}": each for key, each in section.items()} or {name: field}).items():
            yield f"key {key} exists"
            yield from (f"key {key} can be {value}" for value in accepted_values(each))
    for file in CONF_DIR.rglob("*.yaml"):
        name = file.relative_to(CONF_DIR)
        yield f"conf/{name} exists"
        for key, value in flattened(OmegaConf.to_container(OmegaConf.load(file))):
            # This form has the same value, and also tells us whether the user gave it.
            if unset := re.fullmatch(r"\$\{oc\.select:unset\.\w+,(.+)\}", str(value)):
                value = json.loads(unset[1])
            yield f"conf/{name} sets {key} to {json.dumps(value)}"


def flattened(values, prefix=""):
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from flattened(value, f"{prefix}{key}.")
        elif key == "defaults":
            yield from ((key, entry) for entry in value)
        else:
            yield f"{prefix}{key}", value


def facts():
    return {*python_facts(), *command_facts(), *config_facts()}


if __name__ == "__main__":
    print("\n".join(sorted(facts())))
