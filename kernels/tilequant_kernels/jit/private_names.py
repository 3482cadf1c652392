"""Looks up other libraries' private names for the `*_compat` modules, and says when one is gone."""

import operator
import pkgutil
from typing import Any


class MovedNameError(ImportError):
    """A library no longer has a private name that tilequant uses."""

    def __init__(self, library: str, name: str) -> None:
        from importlib.metadata import version

        super().__init__(
            f"{library} {version(library)} has no {name}, which tilequant uses. Install a "
            f"version of {library} that tilequant's requirements allow; `pip check` names them."
        )


def find(library: str, name: str) -> Any:
    """The object with a dotted `name`, imported from the distribution called `library`."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise MovedNameError(library, name) from error


def attribute(library: str, owner: object, name: str) -> Any:
    """A private attribute that only instances have."""
    try:
        return operator.attrgetter(name)(owner)
    except AttributeError as error:
        raise MovedNameError(library, f"{type(owner).__name__}.{name}") from error
