import csv
import io
import json

import openpyxl
import pandas as pd
import pytest
import torch

import interp_icl as icl
from interp_icl.tasks.contrast import Contrast

HEADER = ("clean", "corrupted", "answer", "foil")
ROWS = [
    ("Ann met Bob, and Ann spoke to", "Ann met Bob, and Eve spoke to", "Bob", "Ann"),
    ('Zoé said "no"; it is', 'Zoé said "ok"; it is', "NA", "007"),
    ("The opposite of hot is", "The opposite of big is", "cold", "small"),
]
FRAME = pd.DataFrame(ROWS, columns=HEADER)
YEARS = "clean,corrupted,label\nFrom 1352 to 13,From 1301 to 13,52\nFrom 1642 to 16,From 1601 to 16,42\n"


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_text(content, encoding="utf-8", newline="")
    return Contrast.from_file(tmp_path / name, **options)


def scored_text(prompts, index):
    return "".join(prompts.origin.target_names(prompts, index))


@pytest.mark.parametrize("separator", [",", ";", "\t", "|"])
@pytest.mark.parametrize("header", [HEADER, [" Clean", "CORRUPT ", "Label", "Foil"]])
@pytest.mark.parametrize("above", [[], [["My texts"], []], [["Made", "by", "me", "today"]]])
def test_tables_as_people_save_them(tmp_path, separator, header, above):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerows([*above, header, ROWS[0], [], ["", ""], *ROWS[1:]])
    assert read(tmp_path, "c.CSV", "\ufeff" + buffer.getvalue()).rows == ROWS


@pytest.mark.parametrize("orient", ["records", "dict", "list", "index", "split"])
def test_json_shapes(tmp_path, orient):
    assert read(tmp_path, "c.json", json.dumps(FRAME.to_dict(orient))).rows == ROWS


def test_other_formats_and_python_objects(tmp_path):
    import datasets

    assert read(tmp_path, "c.json", json.dumps([HEADER, *ROWS])).rows == ROWS
    assert read(tmp_path, "c.json", json.dumps(FRAME.to_dict("records")[0])).rows == ROWS[:1]
    assert read(tmp_path, "c.jsonl", FRAME.to_json(orient="records", lines=True)).rows == ROWS
    FRAME[list(HEADER[::-1])].assign(source="mine").to_parquet(tmp_path / "c.parquet")
    assert Contrast.from_file(tmp_path / "c.parquet").rows == ROWS
    for table in (FRAME, datasets.Dataset.from_pandas(FRAME)):
        assert Contrast.from_table(table).rows == Contrast(table).rows == ROWS
    assert Contrast(ROWS).rows == Contrast(FRAME.to_dict("records")).rows == ROWS
    assert Contrast([("a", "b", " c ")]).rows == [("a", "b", "c", None)]


def test_workbooks(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes", "only"])
    sheet = book.create_sheet("texts")
    for row in [["Title"], HEADER, *ROWS]:
        sheet.append(row)
    book.save(tmp_path / "c.xlsx")
    assert Contrast.from_file(tmp_path / "c.xlsx").rows == ROWS
    book.copy_worksheet(sheet).delete_rows(3)
    book.save(tmp_path / "c.xlsx")
    with pytest.raises(ValueError, match="Choose with sheet="):
        Contrast.from_file(tmp_path / "c.xlsx")
    assert Contrast.from_file(tmp_path / "c.xlsx", "texts Copy").rows == ROWS[1:]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.csv", "clean,answer\na,b\n", "needs the columns clean, answer, and corrupted or foil"),
        ("c.csv", "input,output\na,b\n", r"line 1\) is \['input', 'output'\].*needs the columns"),
        ("c.csv", "clean,corrupted,answer,foil\na,,b,\n", "neither corrupted texts nor foils"),
        ("c.csv", "clean,corrupted,answer\n", "a header but no rows"),
        ("c.csv", "clean,corrupted,answer\na,b,c\nd,,f\n", "line 3, the 'corrupted' cell is empty"),
        ("c.csv", "clean,corrupted,answer\na, then,b,c\n", "line 2 has more cells"),
        ("c.csv", "clean,answer,foil\na,b,b\n", "line 2, the answer and the foil are both 'b'"),
        ("c.csv", "clean,answer,foil,Foil\na,b,c,d\n", "more than one column is named 'foil'"),
        ("c.json", '[{"clean": "a", "answer": ["b", "c"], "foil": "d"}]', "'answer' cell is a list"),
        ("c.json", '[["a", "b", "c"]]', "needs the columns"),
    ],
)
def test_errors_name_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    ("rows", "message"),
    [("c.csv", "Contrast.from_file"), ([], "at least one row"), ([("a", "b")], "Row 1 must be")],
)
def test_bad_rows(rows, message):
    with pytest.raises(ValueError, match=message):
        Contrast(rows)


def test_a_contrast_is_not_taken_for_pairs_unasked(tmp_path):
    FRAME.assign(source="mine").to_csv(tmp_path / "c.csv")
    with pytest.raises(ValueError, match="holds clean and corrupted texts, not pairs"):
        icl.TextTask.from_file(tmp_path / "c.csv")
    assert icl.TextTask.from_file(tmp_path / "c.csv", columns=("foil", "answer")).pairs[0] == ("Ann", "Bob")


@pytest.mark.parametrize(
    "row",
    [
        ("to the year 13", "to the year 13", "52"),
        ("pi is 3.", "e is 2.", "14"),
        ("print(", "len(", "x"),
        ("It is John", "It is Mary", "'s"),
        ("水は", "火は", "冷"),
        ("Answer:\n", "Reply:\n", "yes"),
        ("It is", "It is 1", "5"),
        ("It is 1", None, "one", "2"),
    ],
)
def test_a_doubtful_space_is_asked_about(row):
    with pytest.raises(ValueError, match=r"record 1.*separator=''.*--separator"):
        Contrast([row])
    assert Contrast([row], separator=" ").separator == " "


def test_the_separator_is_all_that_stands_before_the_answer(tmp_path, llama):
    with pytest.raises(ValueError, match=r"line 2.*'From 1352 to 13' and '52'.*separator="):
        read(tmp_path, "y.csv", YEARS)
    for separator, text, answer in [("", "13", "52"), (" ", "13", " 52"), (":\n ", "13:\n", " 52")]:
        contrast = read(tmp_path, "y.csv", YEARS, separator=separator)
        first = contrast.drawn().index(0)
        for prompts in contrast.prompts(llama):
            assert "".join(prompts.token_names(first)[: prompts.last[first] + 1]).endswith(text)
            assert scored_text(prompts, first) == answer
    with pytest.raises(ValueError, match="which the empty separator would drop"):
        Contrast([("to", "by", " Bob")], separator="")
    with pytest.raises(ValueError, match=r"line 2.*which the empty separator would drop"):
        read(tmp_path, "y.csv", 'clean,corrupted,answer\n"So, to",by, Bob\n', separator="")
    padded = read(tmp_path, "y.csv", 'clean, corrupted, answer\n13, 13, 52\n14, "So, 14", 53\n', separator="")
    assert padded.rows == [("13", "13", "52", None), ("14", "So, 14", "53", None)]
    with pytest.raises(ValueError, match="merge into this model's token ' York'"):
        Contrast([("New Yo", "Old Yo", "rk")], separator="").prompts(llama)


def test_prompts_are_those_made_by_hand(tmp_path, llama):
    contrast = read(tmp_path, "names.csv", FRAME.to_csv(index=False))
    clean, corrupted = contrast.prompts(llama, seed=3, bos=False)
    rows = [ROWS[number] for number in contrast.drawn(seed=3)]
    for side, prompts in enumerate((clean, corrupted)):
        texts = [[row[side], f" {row[2]}"] for row in rows]
        expected = icl.free_text_prompts(llama, texts, foils=[f" {row[3]}" for row in rows], bos=False)
        assert torch.equal(prompts.inputs, expected.inputs) and torch.equal(prompts.targets, expected.targets)
        found, wanted = (icl.evaluate(llama, given, metric="logit_diff") for given in (prompts, expected))
        assert torch.equal(found.values, wanted.values)
    assert clean.settings["task"] == corrupted.settings["task"] == "names"
    assert corrupted.settings["control"] == "corrupted texts" and "control" not in clean.settings


def test_sampling(llama):
    contrast = Contrast([(f"Number {number % 100} is", None, "yes", "no") for number in range(150)])
    clean, corrupted = contrast.prompts(llama)
    assert len(clean) == len(clean.queries.unique()) == 64 and corrupted is None
    assert sorted(contrast.drawn(100)) == list(range(100))
    assert contrast.drawn(5) == contrast.drawn()[:5] != contrast.drawn(5, seed=1)
    with pytest.raises(ValueError, match="has 100 different ones, and n is 101"):
        contrast.prompts(llama, n=101)
