"""Loads a chat template, and renders it in Jinja's sandbox to the same text as transformers does."""

import datetime
import functools
import json
import os
from collections.abc import Mapping
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.runtime
import jinja2.sandbox
import jinja2.utils

from jaxloader.errors import DataError
from jaxloader.terminal import warn
from jaxloader.text.encoder import Encoder
from jaxloader.text.engines.base import END_OF_TEXT
from jaxloader.text.messages import Message, text_of
from jaxloader.text.tokenizer_files import read_template

Variables = Mapping[str, Any]
"""What a template can read apart from the messages."""
DATE = datetime.datetime(2024, 7, 26)
"""The date that templates see in place of the real one, so that rows do not change from day to day."""
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_DICT_ATTRIBUTES = frozenset(dir(dict))


class TemplateError(DataError):
    """A chat template raised an error. The caller that knows the record adds its place."""


class ChatTemplate:
    """A Jinja chat template with the user's `template_vars`. It pickles as its source."""

    def __init__(self, template: object, variables: Variables | None, encoder: Encoder) -> None:
        if not isinstance(variables, Mapping | None) or "messages" in (variables or ()):
            raise TypeError(f"template_vars must be a dict without 'messages', not {variables!r:.60}.")
        self.source = _find_source(template, encoder)
        self.tool_source = encoder.declared.templates.get("tool_use") if template is None else None
        """The template that the tokenizer has for chats with tools, if any."""
        self._given = dict(variables or {})
        self.variables = {
            "tools": None,
            "documents": None,
            "add_generation_prompt": False,
            "strftime_now": _parse_date(self._given.get("date", DATE)).strftime,
            **_token_variables(encoder),
            **self._given,
        }
        if "eos_token" not in self.variables and "eos_token" in self.source:
            raise ValueError(
                f"The chat template writes eos_token, but {encoder.name} declares no end token. "
                "Pass eos= to load_tokenizer."
            )
        _compile(self.source)

        # Content is a string or a list of parts. The templates of vision models may accept only parts.
        self._needs_parts = False
        as_text, as_parts = self._sample(str), self._sample(_as_parts)
        self._needs_parts = "12345" not in as_text and "12345" in as_parts
        self.accepts_parts = self._needs_parts or as_text == as_parts

    def render(self, messages: list[Message], variables: Variables | None = None, **more: object) -> str:
        """Returns the text of a chat. `variables` are the record's own, such as its tools."""
        if self._needs_parts:
            messages = [
                m if isinstance(m.get("content"), list) else {**m, "content": _as_parts(text_of(m))}
                for m in messages
            ]
        context = {**self.variables, **(variables or {}), **more, "messages": messages}
        source = self.tool_source if self.tool_source and context["tools"] else self.source
        try:
            return _compile(source).render(context)
        except Exception as error:  # A template is a program, so it can fail in any way.
            raise TemplateError(f"the chat template raised {type(error).__name__}: {error}") from None

    def mentions(self, text: str) -> bool:
        """Whether the template's source contains `text`, such as the name of a variable."""
        return text in self.source or text in (self.tool_source or "")

    def key(self) -> list[object]:
        """Returns the template's part of a cache key, as JSON values."""
        return [self.source, self.tool_source, _with_types(self._given)]

    def _sample(self, form: Any) -> str:
        chat = [{"role": "user", "content": form("Hi")}, {"role": "assistant", "content": form("12345")}]
        try:
            return self.render(chat)
        except TemplateError:
            return f"failed with {form.__name__}"


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _with_types(value: object) -> object:
    """Returns `value` in a JSON form that keeps apart what a template can tell apart, such as keys 1 and "1"."""
    if isinstance(value, Mapping):
        content: object = [[_with_types(key), _with_types(item)] for key, item in value.items()]
    elif isinstance(value, list | tuple):
        content = list(map(_with_types, value))
    elif isinstance(value, str | int | float | datetime.date | None):
        content = repr(value)
    else:
        raise ValueError(
            f"cache_dir cannot tell when {value!r:.60} in template_vars changes. Pass only strings, numbers, "
            "dates, lists and dicts, or leave cache_dir out."
        )
    return [type(value).__name__, content]


def _find_source(template: object, encoder: Encoder) -> str:
    """Returns the Jinja text that the user's `template=` stands for."""
    own = encoder.declared.templates
    if isinstance(template, os.PathLike):
        return read_template(template)
    if template in (None, "default"):
        if "default" not in own:
            choices = ", ".join(map(repr, [*own, "chatml"]))
            raise ValueError(f"{encoder.name} has no chat template. Pass template={choices} or Jinja text.")
        return own["default"]
    expected = "A chat template must be 'chatml', Jinja text, or the pathlib.Path of a Jinja file"
    if not isinstance(template, str):
        raise TypeError(f"{expected}, not {template!r:.60}.")
    if template == "chatml":
        if missing := [m for m in ("<|im_start|>", "<|im_end|>") if encoder.token_id(m) is None]:
            warn(
                f"{encoder.name} has no token for {' or '.join(missing)}, which the chatml template writes. "
                "Each becomes several ordinary tokens, so generation must stop on that text. Add them as "
                "special tokens, or use a template that ends a turn with {{ eos_token }}."
            )
        return CHATML
    if template not in own and "{{" not in template and "{%" not in template:
        raise ValueError(f"{expected}, not {template!r:.60}.")
    return own.get(template, template)


def _token_variables(encoder: Encoder) -> dict[str, str]:
    tokens = dict(encoder.declared.tokens)
    spellings = {i: token for token, i in encoder.specials.items()}
    for role, i in (("bos_token", encoder.bos_id), ("eos_token", encoder.eos_id)):
        if i is not None:
            tokens[role] = spellings.get(i) or encoder.engine.decode([i])
    return {"eos_token": END_OF_TEXT, **tokens} if encoder.ends_with_text else tokens


def _parse_date(value: Any) -> datetime.date:
    try:
        return value if isinstance(value, datetime.date) else datetime.datetime.fromisoformat(value)
    except (TypeError, ValueError):
        raise ValueError(
            f"template_vars['date'] must be a date or 'YYYY-MM-DD', not {value!r:.60}."
        ) from None


# Jinja, set up as transformers sets it up.


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with quicker checks of attributes. They would take over half of a template's time."""

    _verdicts: ClassVar[dict[tuple[type, str], bool]] = {}

    def is_safe_attribute(self, obj: object, attr: str, value: object) -> bool:
        if type(obj) not in (dict, list, str, jinja2.utils.Namespace):
            return super().is_safe_attribute(obj, attr, value)
        # For these types, Jinja decides by the type and the name alone.
        if (key := (type(obj), attr)) not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]

    def getattr(self, obj: object, attribute: str) -> object:
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is jinja2.runtime.LoopContext and attribute in ("first", "last", "index", "index0"):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


class _GenerationTag(jinja2.ext.Extension):
    """Accepts the `{% generation %}` blocks that some templates contain. Masks do not depend on them."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(
            parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line
        )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Replaces Jinja's own `tojson`, which escapes HTML and sorts keys."""
    known = {name: options[name] for name in ("separators", "sort_keys") if name in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **known)


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    try:
        template = environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(
            f"The chat template is not valid Jinja: line {error.lineno}: {error.message}"
        ) from None
    template.globals = dict(template.globals)  # Each rendering copies them, which is slow from a ChainMap.
    return template
