"""argparse, with errors that are UsageErrors, and with the flags that the configs declare."""

import argparse
import copy
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

from tritonbench_attn.config import PROGRAM
from tritonbench_attn.errors import UsageError
from tritonbench_attn.options import as_texts, last_text, options_of, unknown_flag
from tritonbench_attn.workloads.case_options import GROUPS, NEGATED_FLAG
from tritonbench_attn.workloads.workload import Workload

T = TypeVar("T")


class _Last(argparse.Action):
    """Stores a command's own argument, and warns if it replaces another value."""

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        if self.dest in args.given:
            values = (getattr(args, self.dest), value)
            last_text(str(flag), [",".join(as_texts(each)) for each in values])
        args.given[self.dest] = flag
        setattr(args, self.dest, value)


class _Collect(argparse.Action):
    """Adds a flag's text to `args.flags`, unread, under the flag's main spelling."""

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        texts = args.flags.setdefault(self.option_strings[0], [])
        if isinstance(value, str):
            texts.append(value)


class _HelpAll(argparse.Action):
    def __call__(self, parser: Any, *_: Any) -> None:
        print(parser.format_whole_help(), end="")
        parser.exit()


class Parser(argparse.ArgumentParser):
    """Gives a config's flags as `args.flags`, and a command's own arguments as argparse does."""

    def __init__(self, command: str, description: str | None = None) -> None:
        super().__init__(
            prog=f"{PROGRAM} {command}",
            description=description,
            formatter_class=functools.partial(
                argparse.RawDescriptionHelpFormatter, max_help_position=28
            ),
            allow_abbrev=False,  # an abbreviation would break when a later release adds a flag
        )
        self._command = command
        self._groups: dict[str, argparse._ArgumentGroup] = {}
        self._common: Collection[str] = ()
        self.register("action", None, _Last)

    @property
    def arguments(self) -> list[argparse.Action]:
        return self._actions

    @property
    def sections(self) -> dict[str, list[argparse.Action]]:
        """The arguments that have help, under the title of each group."""
        return {
            str(group.title): shown
            for group in self._action_groups
            if (shown := [each for each in group._group_actions if each.help != argparse.SUPPRESS])
        }

    def show_only(self, *common: str) -> None:
        """Keeps --help to these flags, and adds --help-all for the rest. Call it last."""
        self.add_argument("--help-all", action=_HelpAll, nargs=0, help="show every flag")
        self.usage = "%(prog)s [options]"
        self._common = (*common, "--help", "--help-all")
        assert all(flag in self._option_string_actions for flag in common)

    def format_help(self) -> str:
        if not self._common:
            return self.format_whole_help()
        formatter = self._get_formatter()
        formatter.add_usage(self.usage, [], [])
        formatter.add_text(self.description)
        for title, arguments in self.sections.items():
            formatter.start_section(title)
            for argument in map(copy.copy, arguments):
                argument.option_strings = [f for f in argument.option_strings if f in self._common]
                if argument.option_strings:
                    formatter.add_argument(argument)
            formatter.end_section()
        return formatter.format_help()

    def format_whole_help(self) -> str:
        return super().format_help()

    def group(self, title: str) -> argparse._ArgumentGroup:
        if title not in self._groups:
            self._groups[title] = self.add_argument_group(title)
        return self._groups[title]

    def add_flag(
        self,
        group: str,
        *spellings: str,
        help: str | None = None,
        metavar: str | None = None,
        nargs: int | str | None = None,
    ) -> None:
        """Adds a flag to collect. Without any help it is hidden."""
        shown = argparse.SUPPRESS if help is None else help.replace("%", "%%")
        self.group(group).add_argument(
            *spellings,
            action=_Collect,
            nargs=nargs,
            metavar=metavar,
            help=shown,
            default=argparse.SUPPRESS,
        )

    def add_options(self, config_class: type, *just: str) -> None:
        """Adds the options that a config declares, or just those with these names."""
        for name, each in options_of(config_class).items():
            if just and name not in just:
                continue
            nargs: int | str | None = None
            if each.parse is None:
                nargs = 0
            elif each.when_bare is not None:
                nargs = "?"
            self.add_flag(
                each.group,
                each.flag,
                *each.aliases,
                help=each.help,
                metavar=each.metavar,
                nargs=nargs,
            )
            for flag, text in each.shorthands.items():
                self.add_flag(each.group, flag, help=f"the same as {each.flag} {text}", nargs=0)

    def add_workload(self) -> None:
        self.add_options(Workload)
        for title, options in GROUPS.items():
            for each in options:
                nargs = None if each.metavar else 0
                self.add_flag(title, each.flag, help=each.help, metavar=each.metavar, nargs=nargs)
        self.add_flag(
            "features", NEGATED_FLAG, help="for an operator that has it by default", nargs=0
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        args, rest = self.parse_known_args(arguments, argparse.Namespace(given={}, flags={}))
        if rest and "--op" not in args.flags:
            raise unknown_flag(rest[0].partition("=")[0], self._option_string_actions)
        for flag, texts in _operator_flags(rest):
            args.flags.setdefault(flag, []).extend(texts)
        args.command_line = (PROGRAM, self._command, *arguments)  # for the results file
        return args


def _operator_flags(words: Sequence[str]) -> Iterator[tuple[str, list[str]]]:
    """Reads a plugin operator's own: `--frames 2,4`, `--frames=2`, `--tiled` or `--no-tiled`."""
    left = list(words)
    while left:
        flag, has_value, text = left.pop(0).partition("=")
        if not flag.startswith("--"):
            raise UsageError(f"unrecognized argument {flag!r}")
        if has_value:
            yield flag, [text]
        elif left and not left[0].startswith("--"):
            yield flag, [left.pop(0)]
        else:
            yield flag, []


def argument_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Wraps a parser of ours for argparse, which would otherwise replace its message."""

    def parsed(text: str) -> T:
        try:
            return parse(text)
        except UsageError as error:
            raise argparse.ArgumentTypeError(str(error)) from error

    return parsed
