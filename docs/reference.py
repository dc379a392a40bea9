"""Writes api.md from the public signatures and docstrings: python -m docs.reference

A docstring is Markdown, with Google's sections at its end. A mention of a page becomes a link.
"""

import dataclasses
import importlib
import inspect
import json
import pathlib
import re
import textwrap
from collections.abc import Iterator
from typing import Any

PAGE = pathlib.Path(__file__).with_name("api.md")

# Each section's title, its module, and its names in order. With none, it has all of `__all__`.
SECTIONS = [
    ("The layers", "jax_ep", "moe_mlp moe Load route"),
    ("Flax", "jax_ep.nnx", "MoE Aux BalanceBias QuantizedWeight CheckpointError"),
    ("The exchanges", "jax_ep", "plan Plan dispatch combine dispatch_fp8"),
    ("Low-latency exchanges", "jax_ep", "low_latency_dispatch low_latency_combine"),
    ("Placing experts", "jax_ep", "place_experts move_experts"),
    ("Products", "jax_ep", "grouped_matmul row_groups quantize dequantize Quantized"),
    ("Runtime", "jax_ep", "initialize Config shutdown check live_ranks"),
    ("Diagnostics", "jax_ep", "stats Stats nvlink_domains get_rdma_gbs rdma_status"),
    ("Errors and warnings", "jax_ep", "CommunicationError FallbackWarning SetupWarning"),
]
_SHARED_RULES = "jax_ep.ops"  # Its docstring, past the first line, opens the page.
_TABLED_ELSEWHERE = {"Config"}

_HEADER = """<!-- Written by `python -m docs.reference`. Edit the docstrings, and not this file. -->

# API reference"""
_COLUMNS = {"Args": "argument", "Attributes": "field", "Keys": "key", "Raises": "raises"}
_WIDTH = 100


def format_default(value: Any) -> str:
    if isinstance(value, type) and hasattr(value, "dtype"):
        return f"jnp.{value.__name__}"
    return json.dumps(value) if isinstance(value, str) else repr(value)


def format_signature(name: str, function: Any) -> str:
    """Without annotations, whose aliases expand differently in each version of jax."""
    parts: list[str] = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(p[0] == "*" for p in parts):
            parts.append("*")
        text = str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
        if parameter.default is not parameter.empty:
            text += f"={format_default(parameter.default)}"
        if text != "self":
            parts.append(text)
    listed = ", ".join(parts)
    if len(f"{name}({listed})") > _WIDTH:
        listed = "\n" + textwrap.indent(textwrap.fill(listed, _WIDTH - 4), "    ") + "\n"
    return f"```python\n{name}({listed})\n```"


def format_section(title: str, body: str) -> str:
    body = textwrap.dedent(body).strip()
    if title not in _COLUMNS:
        return f"**{title}:** {body}"
    lines = [f"| {_COLUMNS[title]} | {'when' if title == 'Raises' else 'meaning'} |", "|---|---|"]
    for entry in re.split(r"\n(?=\S)", body):
        name, meaning = " ".join(entry.replace("|", r"\|").split()).split(": ", 1)
        lines.append(f"| `{name}` | {meaning} |")
    return "\n".join(lines)


def describe(name: str, value: Any, level: str = "###") -> Iterator[str]:
    """A heading and the paragraphs under it, and then those of a class's public methods."""
    yield f"{level} {name}"
    if not inspect.isclass(value):
        yield format_signature(name, value)
    elif inspect.isfunction(vars(value).get("__init__")) and not dataclasses.is_dataclass(value):
        yield format_signature(name, value.__init__)
    if not value.__doc__:
        raise ValueError(f"{name} is public, and needs a docstring")
    titles = "|".join([*_COLUMNS, "Returns"])
    text, *rest = re.split(rf"\n\n({titles}):\n", inspect.cleandoc(value.__doc__))
    yield text
    if name not in _TABLED_ELSEWHERE:
        yield from map(format_section, rest[::2], rest[1::2])
    for key, member in vars(value).items() if inspect.isclass(value) else ():
        is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
        if is_method and (key == "__call__" or not key.startswith("_")):
            yield from describe(f"{name}.{key}", getattr(value, key), f"{level}#")


def render() -> str:
    rules = inspect.cleandoc(importlib.import_module(_SHARED_RULES).__doc__ or "")
    contents, blocks = ["| section | names |", "|---|---|"], []
    missing = {
        (module, name)
        for _, module, _ in SECTIONS
        for name in importlib.import_module(module).__all__
        if not name.startswith("_")
    }
    for title, module_name, listed in SECTIONS:
        module = importlib.import_module(module_name)
        prefix = f"{module_name}.".removeprefix("jax_ep.")
        names = listed.split() or module.__all__
        missing -= {(module_name, name) for name in names}
        contents.append(
            f"| [{title}](#{title.lower().replace(' ', '-')}) | `{'`, `'.join(names)}` |"
        )
        blocks.append(f"## {title}")
        for name in names:
            blocks += describe(prefix + name, getattr(module, name))
    if missing:
        raise ValueError(f"add {sorted(missing)} to SECTIONS in {__file__}")
    page = "\n\n".join([_HEADER, "\n".join(contents), rules.split("\n\n", 1)[1], *blocks])
    page = re.sub(r"docs/([\w-]+\.md)(#[\w-]+)?", r"[\1](\1\2)", page)
    return page + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
