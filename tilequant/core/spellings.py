"""Custom formats as text: the call that a name asks for, and the format that a call spells."""

import ast
import contextlib
import re

from .format import Format

_INTEGER = re.compile(r"(?:int|i|q(?=\d[fs]))(\d)([fs]?)")
_UNSIGNED = re.compile(r"u(?:int)?(\d)")
_FLOAT = re.compile(r"(?:(?:fp|float)(\d)_?)?(?:e(\d)m(\d)(?:fn)?)?")
_USUAL_EXPONENTS = {2: 1, 3: 2, 4: 2, 5: 2, 6: 2, 7: 3, 8: 4}  # by width; OCP's where it has one


def _arguments(name: str) -> str | None:
    """Blocks and scales follow the named relatives: `mxfp4`, `int4` and `fp8_e4m3`."""
    element, mx = name.removeprefix("mx"), "32, 'ue8m0'" * name.startswith("mx")
    integer_blocks = mx or "128, 'f16'"
    if found := _INTEGER.fullmatch(element):
        if found[1] == "1":
            return f"'u1', {integer_blocks}, codebook=[-1, 1]"
        return f"'q{found[1]}{found[2] or 'f'}', {integer_blocks}"
    if found := _UNSIGNED.fullmatch(element):
        return f"'u{found[1]}', {integer_blocks}, zero_point=True"
    if not (found := _FLOAT.fullmatch(element)):
        return None
    bits = int(found[1] or 0)
    x = int(found[2] or _USUAL_EXPONENTS.get(bits, 0))
    y = int(found[3] or bits - 1 - x)
    float_blocks = mx or "'row', 'f32'"
    return f"'e{x}m{y}', {float_blocks}" if bits in (0, 1 + x + y) else None


def call_that_makes(name: str) -> str | None:
    """For a name such as "int3", "uint5", "fp5_e2m2" or "mxint4", if any format fits it."""
    if arguments := _arguments(name):
        with contextlib.suppress(ValueError):
            format_called(call := f"Format({arguments})")
            return call
    return None


def format_called(text: str) -> Format | None:
    """From a call with literal arguments, which is parsed and never run. None for other text."""
    text = text.removeprefix("tq.")
    if not text.startswith("Format("):
        return None
    refusal = f"cannot read {text[:80]!r}. Give literals, as in Format('e3m0', 32, 'f16')."
    try:
        match ast.parse(text, mode="eval").body:
            case ast.Call(ast.Name(), given, named):
                arguments = [ast.literal_eval(one) for one in given]
                options = {str(one.arg): ast.literal_eval(one.value) for one in named}
            case _:
                raise ValueError(refusal)
    except (SyntaxError, TypeError, ValueError):
        raise ValueError(refusal) from None
    try:
        return Format(*arguments, **options)
    except TypeError as error:
        raise ValueError(error) from None
