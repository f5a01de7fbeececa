"""Formats tables as Markdown, LaTeX and CSV. Each format escapes user-supplied text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from benchmarks.reporting.table import MINUS_SIGN, PUBLISHED_SUFFIX, Entry, Number, SettingValue, Table

MAX_LATEX_ROWS = 36
"""A float cannot span pages, so a longer table is split into several."""

GREEK_COMMANDS = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi "
    "chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
MATH_COMMANDS = dict(zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ", GREEK_COMMANDS.split(), strict=True)) | {
    "±": "pm",
    "×": "times",
    "≤": "leq",
    "≥": "geq",
    "→": "rightarrow",
    "∞": "infty",
}
LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"$\\{command}$" for character, command in MATH_COMMANDS.items()}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        "†": r"$^\dagger$",
        MINUS_SIGN: "$-$",
    }
)


def format_text(entry: Entry) -> str:
    """Return ``entry`` as plain text on one line. None becomes a dash."""
    return "–" if entry is None else " ".join(str(entry).split())


def format_markdown(table: Table) -> str:
    def format_row(entries: Sequence[Entry]) -> str:
        return f"| {' | '.join(map(_format_markdown_entry, entries))} |"

    delimiter_row = "|---|" + "---:|" * (len(table.header) - 1)
    lines = [_format_markdown_entry(table.caption), "", format_row(table.header), delimiter_row]
    return "\n".join([*lines, *map(format_row, table.rows), ""])


def format_latex(table: Table, label: str) -> str:
    """Return ``table`` as floats labeled ``tab:LABEL``. They require the booktabs and graphicx packages."""

    def format_row(entries: Sequence[Entry]) -> str:
        return " & ".join(map(_format_latex_entry, entries)) + r" \\"

    header, group_header, lines = list(table.header), [], []
    if count := table.published_column_count:  # one heading for all these columns keeps them narrow
        header[1 : 1 + count] = [name.removesuffix(PUBLISHED_SUFFIX) for name in header[1 : 1 + count]]
        group_header = [
            rf" & \multicolumn{{{count}}}{{c}}{{Published}} \\",
            rf"\cmidrule(lr){{2-{1 + count}}}",
        ]
    for start in range(0, max(len(table.rows), 1), MAX_LATEX_ROWS):
        lines += [r"\begin{table}", r"\centering", r"\setlength{\tabcolsep}{4pt}"]
        if start:
            lines.append(rf"\tablename~\ref{{tab:{label}}}, continued.\par\smallskip")
        else:
            lines += [
                rf"\caption{{{_format_latex_entry(table.caption)}}}",
                rf"\label{{tab:{label}}}",
                r"\smallskip",
            ]
        lines += [
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
            r"\toprule",
            *group_header,
            format_row(header),
        ]
        for index, row in enumerate(table.rows[start : start + MAX_LATEX_ROWS], start):
            if index == start or index in table.separator_indices:
                lines.append(r"\midrule")
            lines.append(format_row(row))
        lines += [r"\bottomrule", r"\end{tabular}}", r"\end{table}"]
    return "\n".join([*lines, ""])


def format_latex_figure(stem: str, caption: str) -> str:
    """Return a float labeled ``fig:STEM`` that includes ``figures/STEM.pdf``."""
    lines = [
        r"\begin{figure}",
        r"\centering",
        rf"\includegraphics[width=\linewidth,height=0.8\textheight,keepaspectratio]{{figures/{stem}.pdf}}",
        rf"\caption{{{_format_latex_entry(caption)}}}",
        rf"\label{{fig:{stem}}}",
        r"\end{figure}",
    ]
    return "\n".join([*lines, ""])


def format_csv(table: Table) -> str:
    """Return ``table`` with unrounded ASCII numbers, and separate columns for std, low and high."""
    columns: list[list[object]] = []
    for name, *entries in zip(*table.rows_with_header, strict=True):
        columns.append(
            [name, *(entry.value if isinstance(entry, Number | SettingValue) else entry for entry in entries)]
        )
        for attribute in ("std", "low", "high"):
            values = [getattr(entry, attribute, None) for entry in entries]
            if any(value is not None for value in values):
                columns.append([f"{name} {attribute}", *values])
    return format_csv_rows(zip(*columns, strict=True))


def format_csv_rows(rows: Iterable[Sequence[object]]) -> str:
    """Return ``rows`` as CSV. Text that a spreadsheet would evaluate is prefixed with an apostrophe."""
    output = io.StringIO()
    csv.writer(output).writerows(
        [
            f"'{value}" if isinstance(value, str) and value.lstrip().startswith(tuple("=+-@")) else value
            for value in row
        ]
        for row in rows
    )
    return output.getvalue()


def _format_markdown_entry(entry: Entry) -> str:
    if isinstance(entry, Number):
        return f"**{entry.format_value()}**{entry.format_uncertainty()}" if entry.is_best else str(entry)
    return re.sub(r"[\\`*\[\]<>|$&~#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", format_text(entry))


def _format_latex_entry(entry: Entry) -> str:
    if isinstance(entry, Number) and entry.is_best:
        value, uncertainty = entry.format_value(), entry.format_uncertainty()
        bold_math = r"\boldmath" * (MINUS_SIGN in value)
        return (
            rf"\textbf{{{bold_math}{value.translate(LATEX_ESCAPES)}}}{uncertainty.translate(LATEX_ESCAPES)}"
        )
    return re.sub("-(?=-)", "-{}", format_text(entry).translate(LATEX_ESCAPES))  # -- would be a ligature
