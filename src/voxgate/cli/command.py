"""A subcommand that drops none of the values that it is given. By itself, click keeps only an option's last."""

import click


class Command(click.Command):
    def _values_given(self, args: list[str]) -> dict[str, tuple[str, ...]]:
        """For each option that takes one value: all that these arguments give it."""
        options = [param for param in self.params if isinstance(param, click.Option) and not param.is_flag]
        repeatable: list[click.Parameter] = [click.Option([*one.opts, str(one.name)], multiple=True) for one in options]
        reader = click.Command(None, params=repeatable, add_help_option=False)
        values = reader.make_context(None, list(args), ignore_unknown_options=True, resilient_parsing=True).params
        return {one.opts[-1]: values[str(one.name)] or () for one in options if not one.multiple}

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        for option, values in self._values_given(args).items():
            if len(different := list(dict.fromkeys(values))) > 1:
                given = " and ".join(map(repr, different))
                ctx.fail(f"{option} takes one value, and was given {given}. Run the command once for each.")
        for param in self.params:
            if {*param.opts} & {*args} and {*param.secondary_opts} & {*args}:
                ctx.fail(f"{param.opts[0]} and {param.secondary_opts[0]} contradict each other. Give one of them.")
        return super().parse_args(ctx, args)
