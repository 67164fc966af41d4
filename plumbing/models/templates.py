"""Compile chat templates in jinja2's sandbox, with the helpers that `transformers` gives them."""

import json
from datetime import datetime
from typing import Any

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from common import UserError

# No UTF-8 text holds this character. The tokenizer puts it inside any control token that the data
# spells out, so that the token is not recognised, and removes it again before it encodes the text.
BREAK = "\ud800"

# The chat format of a model that has no template. Only a final reply ends with the end token.
_TRANSCRIPT = r"""{{- BOS }}
{%- for message in messages %}
    {{- message['role'].title() + ': ' + message['content'] }}
    {%- if loop.last and message['role'] == 'assistant' and not add_generation_prompt %}
        {{- EOS }}
    {%- else %}
        {{- '\n\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- 'Assistant:' }}
{%- endif %}"""


def transcript(bos: str, eos: str) -> str:
    """The source of a template that writes "User: ...", a blank line, and "Assistant: ..."."""
    source = _TRANSCRIPT.replace("EOS", json.dumps(eos), 1)
    return source.replace("BOS", json.dumps(bos), 1)


def with_last_ending(source: str, old: str, new: str) -> str:
    """The template `source`, but a final reply ends with `new`. Prompts stay as they were."""
    captured = "{% set text %}\n" + source.removesuffix("\n") + "{% endset %}"
    is_reply = f"messages[-1]['role'] == 'assistant' and text.endswith({json.dumps(old)})"
    changed = f"text[:-{len(old)}] + {json.dumps(new)}"
    return f"{captured}{{{{ {changed} if {is_reply} else text }}}}"


def compile_template(source: str, variables: dict[str, str]) -> Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _raise_exception
    started = datetime.now()  # one date for all rows, even if reading them passes midnight
    sandbox.globals["strftime_now"] = lambda pattern: started.strftime(pattern)
    template = sandbox.from_string(source, variables)
    template.globals = dict(template.globals)  # every render copies them, and a ChainMap is slow
    return template


class _Generation(Extension):
    """{% generation %} marks replies for other trainers, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body)


def _to_json(value: Any, ensure_ascii: bool = False, **settings: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which no model was trained on."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, **settings)
    return text.replace("\\ud800", BREAK) if ensure_ascii else text


def _raise_exception(message: str) -> None:
    raise UserError(message)
