"""Help that shows arguments as they are typed, and leads from a wrong command to the right one."""

from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperGroup

# What people type from habit. The nearest spelling, `tables` for `tail`, would mislead them.
_HABITS = {"tail": "journals read --follow", "cat": "journals read"}


class GuidingGroup(TyperGroup):
    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        word = args[0]
        if word not in self.commands and not ctx.resilient_parsing:
            meant = [_HABITS[word]] if word in _HABITS else self._in_groups(word)
            if meant:
                choices = " or ".join(f"`newsreel {each}`" for each in meant)
                ctx.fail(f"No such command {word!r}. Did you mean {choices}?")
        return super().resolve_command(ctx, args)

    def _in_groups(self, word: str) -> list[str]:
        return [
            f"{name} {word}"
            for name, group in self.commands.items()
            if isinstance(group, TyperGroup) and word in group.commands
        ]


class PlainCommand(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        pieces = ["[OPTIONS]"]
        for argument in self._arguments():
            name = argument.metavar if argument.required else f"[{argument.metavar}]"
            pieces.append(f"{name}{'' if argument.nargs == 1 else '...'}")
        return pieces

    def format_options(self, ctx: Any, formatter: Any) -> None:
        options = (one for one in self.get_params(ctx) if not isinstance(one, TyperArgument))
        sections = {
            "Arguments": [(one.metavar, one.help) for one in self._arguments()],
            "Options": [record for one in options if (record := one.get_help_record(ctx))],
        }
        for title, rows in sections.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def _arguments(self) -> list[TyperArgument]:
        return [one for one in self.params if isinstance(one, TyperArgument)]
