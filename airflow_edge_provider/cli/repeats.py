"""A flag that takes one value is refused when it is given two, since the first would be dropped."""

from __future__ import annotations

import copy
from typing import Any

from typer.core import TyperCommand, TyperOption

from airflow_edge_provider.errors import InputError


class NoRepeats(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        single = [
            param
            for param in self.params
            if isinstance(param, TyperOption) and not (param.multiple or param.is_flag or param.count)
        ]
        # A first pass in which these flags keep every value.
        parser = self.make_parser(ctx)
        for param in map(copy.copy, single):
            param.multiple = True
            param.add_to_parser(parser, ctx)
        given, _, _ = parser.parse_args(list(args))
        for param in single:
            if len(values := dict.fromkeys(given.get(param.name or "", []))) > 1:
                flag = max(param.opts, key=len)
                raise InputError(
                    f"{flag} takes one value, but was given {' and '.join(map(repr, values))}",
                    f"give {flag} once; run the command again for another value",
                )
        return super().parse_args(ctx, args)
