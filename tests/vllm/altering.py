"""Makes an installed engine read like another release."""

from fiar.serving import source


def alter(module, replacements, assign=setattr):
    """fiar then reads `module` with these texts replaced. What Python imports stays as it is."""
    parse, original = source.parse, source.find(module).read_bytes()
    altered = original.decode()
    for old, new in replacements.items():
        altered = altered.replace(old, new)

    def parse_altered(text):
        return parse(altered if text == original else text)

    parse_altered.cache_clear = parse.cache_clear
    assign(source, "parse", parse_altered)
