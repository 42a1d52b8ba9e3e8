"""The one way in which templates are loaded, so that every page escapes what users wrote."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from raytide.model.text import duration, money, plural


def environment() -> Environment:
    templates = Environment(
        loader=PackageLoader("raytide.web"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"money": money, "duration": duration, "plural": plural}
    return templates
