"""Score files: ordinary formats give the same rows, and malformed files are rejected with the line."""

import csv
import io
import random

import pytest

from benchmarks.reporting import records, score_files
from benchmarks.reporting.document import make_summary_rows
from benchmarks.reporting.score_files import read_score_file
from datamodules.runtime.errors import UserError
from tests.helpers.report_inputs import read_comparisons, write_score_file

HEADER = "method,task,seed,score"
CLEAN = f"{HEADER}\nmine,pong,1,-3.5\nmine,pong,2,4\nmine,ms_pacman,1,1200\nmine,ms_pacman,2,900\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def add_column(name, *fields):
    """Return ``CLEAN`` with a last column. A field that is None is omitted with its delimiter."""
    lines = zip(CLEAN.splitlines(), [name, *fields], strict=True)
    return "".join(f"{line}\n" if field is None else f"{line},{field}\n" for line, field in lines)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n") + ",,,\r\n\r\n",
        CLEAN.replace("\n", "\r"),
        '\n Score ,GAME,Run,Method,\n-3.5,Pong,1.0,mine,\n"4",PONG,02,Mine,\n,,,,\n'
        "1.2E+03,Ms. Pacman,1,MINE ,\n900,MsPacman,2,mine",
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS.replace("1200", "1.200").replace("-", "−"),
        SEMICOLONS.replace("1200", "1\u202f200,00"),
        CLEAN.replace("1200", '"1,200"'),
        'Final "score, by method\n\nexported;today\n' + CLEAN,
        CLEAN.replace("mine,ms_pacman,1", f"{HEADER}\nmine,ms_pacman,1"),
        add_column("episodes", 100, 100, 100, 100),
        add_column("steps,notes", "100000,rerun", 100_000, 100_000, "100000,"),
        CLEAN.replace("mine,pong,2", "ｍｉｎｅ,Ｐｏｎｇ,2"),
        add_column("notes", '"two, short\nlines, of, text, here"', "", '5" disk', None),
        add_column("Total Timesteps", "100k", "1e5", '"100,000"', "100000.0"),
    ],
)
def test_equivalent_formats_give_the_same_summary(text, tmp_path):
    expected = make_summary_rows(read_comparisons(write_score_file(tmp_path, CLEAN, "clean.csv")))
    assert make_summary_rows(read_comparisons(write_score_file(tmp_path, text))) == expected != []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.encode("utf-16"), "CSV UTF-8"),
        ("", "contains no runs or scores"),
        (CLEAN.replace("score", "return"), "line 1: .*one column named score"),
        (add_column("hours", 1, 2, 3, 4).replace("seed,", "seed,,"), "line 1: the header has an unnamed"),
        ("mine,hero,1,5\n" + CLEAN, "line 1: this row precedes the header"),
        (CLEAN.replace("mine,pong,2", ",pong,2"), "line 3: the row has no method"),
        (CLEAN + "mine,Pong,1,-3.5\n", "seed 1 twice: .*line 2 .*line 6 "),
        (CLEAN.replace("1200", "1,200"), "line 4: the row has more fields"),
        (add_column("comment", None, None, 250, None), "line 4: '1200,250' may be one number"),
        (add_column("gpu", "a100", "a100", "a100", 25), "line 5: '900,25' may be one number"),
        (add_column("hours", "", "5,", "", ""), "line 3: '4,5' may be one number"),
        (add_column("steps,notes", 9, "5,9", 9, 9), "line 3: '4,5' may be one number"),
        (add_column("steps,hours", *["100,000"] * 4), "line 2: '100,000' may be one number"),
        (CLEAN.replace("-3.5", "3").replace("1200", '"1,200"'), "line 4: the score '1,200' may have"),
        (SEMICOLONS.replace("-3,5", "3").replace("1200", "1.200"), "line 4: the score '1.200' may have"),
        (SEMICOLONS.replace("900", "900.5"), "line 5: the score '900.5' is not a number"),
        (CLEAN.replace("900", "900 ± 20"), "line 5: the score"),
        (CLEAN.replace("900", "1e999"), "line 5: the score '1e999' exceeds"),
        (add_column("notes", "a", '"b', "c", "d"), "line 3: malformed CSV"),
        (add_column("notes", '"a', "b", 'c"', "d"), "line 2: a quoted field encloses the rows up to line 4"),
        (CLEAN + "mine,pong,Average,0.25\n", "line 6: 'Average' is not a seed"),
        (CLEAN + "mine,pong,Mittelwert,0.25\n", "line 6: 'Mittelwert' is not a seed"),
        (CLEAN + "mine,median,1,0.25\n", "line 6: 'median' is not a task"),
        *[
            (add_column("steps", 1000, budget, 1000, 1000), "line 3: the budget")
            for budget in ("0", "-1000", "1000.5", "nan", "1e999", "many", "")
        ],
        (add_column("frames", *[400_000] * 4), "line 1: the budget must be in environment steps"),
    ],
)
def test_malformed_files_are_rejected_with_the_line(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        read_comparisons(write_score_file(tmp_path, text))


@pytest.mark.parametrize("name", ["steps", "step", "env_steps", "Environment Steps", "global_step", "budget"])
def test_a_budget_column_sets_the_section(name, tmp_path):
    [comparison] = read_comparisons(write_score_file(tmp_path, add_column(name, *["2M"] * 4)))
    assert comparison.name == "atari2000k" and comparison.published.empty


def test_run_ids_are_seeds_and_missing_scores_are_none(tmp_path):
    rows = read_score_file(write_score_file(tmp_path, f"{HEADER}\na,t,Brisk-Sun,N/A\na,t,x9k2,1.250\n"))
    assert [(row.seed, row.score) for row in rows] == [("brisk-sun", None), ("x9k2", 1.25)]


def test_limits_are_enforced(tmp_path, monkeypatch):
    for row, message in [
        ("m{},t,1,0,5", "200 methods"),
        ("m,t:{},1,0,5", "200 tasks"),
        ("m,t,1,0,1{}", "200 sections"),
    ]:
        text = "\n".join([f"{HEADER},steps", *map(row.format, range(201))])
        with pytest.raises(UserError, match=f"maximum of {message}"):
            read_comparisons(write_score_file(tmp_path, text))
    paths = [write_score_file(tmp_path, CLEAN, name) for name in ("a.csv", "b.csv")]
    monkeypatch.setattr(records, "MAX_SCORE_ROWS", 7)
    with pytest.raises(UserError, match=r"b\.csv.*maximum of 7 rows"):
        read_comparisons(*paths)
    monkeypatch.setattr(score_files, "MAX_SCORE_ROWS", 3)
    with pytest.raises(UserError, match=r"line 5: .*maximum of 3 rows"):
        read_comparisons(paths[0])


def make_random_file(rng):
    """Return the text of a valid score file in a random format, and its (method, task, seed, score) rows."""
    delimiter, decimal_mark = rng.choice(",;\t"), rng.choice(".,")
    group_mark = rng.choice(["", " ", "\xa0", "'", "," if decimal_mark == "." else "."])
    number_format = f",.{rng.choice([1, 2, 4])}f"
    columns = rng.sample([*HEADER.split(","), "notes"], 5)
    output = io.StringIO()
    line_end, quoting = rng.choice(["\n", "\r\n", "\r"]), rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(output, delimiter=delimiter, lineterminator=line_end, quoting=quoting)
    writer.writerows(
        [rng.choice([[], ["Scores, by seed; final"], [""] * 5]) for _ in range(rng.randrange(3))]
    )
    writer.writerow([rng.choice([name, name.upper(), f" {name.title()} "]) for name in columns])
    expected = []
    for seed in range(rng.randint(1, 8)):
        score = format(rng.gauss(0, 10 ** rng.randrange(7)), number_format)
        fields = {
            "method": rng.choice(["ours", "a,b", 'x "y"', "p;q", "Größe"]),
            "task": rng.choice(["pong", "Up, Down"]),
            "seed": str(seed),
            "score": score.translate({ord(","): group_mark, ord("."): decimal_mark}),
            "notes": rng.choice(["", "rerun; slow", f"first{line_end}second", 'the "best"']),
        }
        writer.writerows([[fields[name] for name in columns]] + [[]] * rng.randrange(2))
        expected.append((fields["method"], fields["task"], fields["seed"], float(score.replace(",", ""))))
    return rng.choice(["", "\ufeff"]) + output.getvalue(), expected


def test_random_formats_round_trip(tmp_path):
    rng = random.Random(0)
    for _ in range(500):
        text, expected = make_random_file(rng)
        assert [row[1:5] for row in read_score_file(write_score_file(tmp_path, text))] == expected, text


def test_random_corruption_is_rejected_in_one_line_or_affects_only_adjacent_rows(tmp_path):
    rng, rejection_count, trial_count = random.Random(1), 0, 1000
    for _ in range(trial_count):
        text, expected = make_random_file(rng)
        index = rng.randrange(len(text))
        corrupted = text[:index] + rng.choice(["", *'",;\t\n\r\0.-e9 ']) + text[index + rng.randrange(2) :]
        try:
            rows = [row[1:5] for row in read_score_file(write_score_file(tmp_path, corrupted))]
        except UserError as error:
            assert ", line " in str(error) and len(str(error).splitlines()) == 1
            rejection_count += 1
        else:  # corrupting a line end can join two rows
            assert len(rows) >= len(expected) - 1 and len(set(expected) - set(rows)) <= 2, corrupted
    assert 0 < rejection_count < trial_count
