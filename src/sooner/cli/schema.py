"""`sooner schema`."""

import argparse
import json
from typing import Any


def add_commands(commands: Any) -> None:
    summary = "print the config's JSON Schema, for an editor"
    commands.add_parser("schema", help=summary, description=summary).set_defaults(run=_run)


def _run(arguments: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    from sooner.config.schema import Config

    schema = Config.model_json_schema()
    for section in (schema, *schema["$defs"].values()):
        section["properties"]["//"] = {"description": "A comment."}
    print(
        json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}, indent=1)
    )
    return 0
