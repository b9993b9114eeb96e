import csv
import datetime
import io
import json
import tracemalloc
import zipfile

import openpyxl
import pandas as pd
import pytest

import interp_icl as icl
from interp_icl.tasks.files import reading as pair_files

PAIRS = [("NA", "null"), ("007", "TRUE"), ("{x}", "a, b; c"), ("café", '咖啡 "x"'), ("=1+1", "1.50")]
RECORDS = [{"Output": y, "id": i, "INPUT": x} for i, (x, y) in enumerate(PAIRS)]


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return icl.TextTask.from_file(tmp_path / name, **options).pairs


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize("header", [["input", "output"], [" Input", "OUTPUT "], ["Text", "Label"]])
@pytest.mark.parametrize("above", [[], [["My pairs"], []], [["Pairs, second try", ""], ["", ""]]])
def test_tables_as_people_save_them(tmp_path, separator, header, above):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=separator).writerows([*above, header, *PAIRS[:2], [], ["", ""], *PAIRS[2:]])
    assert read(tmp_path, "pairs.CSV", "\ufeff" + buffer.getvalue()) == PAIRS


@pytest.mark.parametrize(
    "data",
    [
        RECORDS,
        PAIRS,
        [["input", "output"], *PAIRS],
        dict(PAIRS),
        {"data": RECORDS},
        pd.DataFrame(RECORDS).to_dict(),
        pd.DataFrame(RECORDS).to_dict("index"),
        pd.DataFrame(RECORDS).to_dict("split"),
        pd.DataFrame(PAIRS, columns=["question", "answer"]).to_dict(),
        {"input": [*dict(PAIRS)], "output": [*dict(PAIRS).values()]},
    ],
)
def test_json_shapes(tmp_path, data):
    assert read(tmp_path, "pairs.json", "\ufeff" + json.dumps(data)) == PAIRS


def test_json_lines_keep_numbers_as_written(tmp_path):
    assert read(
        tmp_path, "p.jsonl", '{"input": 1.50, "output": true}\r\n\r\n{"output": 1e3, "input": "a"}'
    ) == [
        ("1.50", "true"),
        ("a", "1e3"),
    ]


def test_column_choice(tmp_path):
    assert read(tmp_path, "p.tsv", "en\tfr\tde\ncat\tchat\tKatze\n", columns=("DE", "en")) == [
        ("Katze", "cat")
    ]
    assert read(tmp_path, "p.csv", "output,input\nb,a\n") == [("a", "b")]
    assert read(tmp_path, "p.csv", "a,b\nc,d\n", header=False) == [("a", "b"), ("c", "d")]


def test_workbooks(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "pairs.xlsx"
    book.active.append(["Notes only"])
    sheet = book.create_sheet("pairs")
    for row in [
        ["Title"],
        [],
        ["Input", "Output", "when"],
        *PAIRS[:4],
        [7, True, datetime.date(2020, 1, 2)],
        [2.5, 3],
    ]:
        sheet.append(row)
    sheet["A8"].number_format = "000"
    book.save(path)
    assert icl.TextTask.from_file(path).pairs == [*PAIRS[:4], ("007", "TRUE"), ("2.5", "3")]
    book.copy_worksheet(sheet)["B9"] = datetime.date(2020, 1, 2)
    book.save(path)
    with pytest.raises(ValueError, match="Choose with sheet="):
        icl.TextTask.from_file(path)
    with pytest.raises(ValueError, match=r"row 9.*Store it as text"):
        icl.TextTask.from_file(path, sheet="pairs Copy")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "a,b,c\n1,2,3\n", "--columns INPUT OUTPUT"),
        ("p.csv", "input,output\na,b\nc,\n", "line 3, the 'output' cell is empty"),
        ("p.csv", "input,output\nUSA,Washington, D.C.\n", "line 2 has more cells"),
        ("p.csv", 'input,output\na,"b\nc,d\n', "quotation mark"),
        ("p.csv", "input,output,Input\na,b,c\n", "more than one column"),
        ("p.csv", "input,output\n", "no pairs"),
        ("p.csv", "", "no row with two columns"),
        ("p.csv", "input,output\ncafé,x\n".encode("cp1252"), "not UTF-8"),
        ("p.json", '[{"input": "a", "output": null}]', "record 1, the 'output' cell is empty"),
        ("p.json", '[{"input": ["a", "c"], "output": "b"}]', "the input is a list"),
        ("p.json", '[{"input": "a", "output": {"b": 1}}]', "a dict"),
        ("p.json", '[{"french": "chat", "english": "cat"}]', "--columns french english"),
        ("p.tsv", "question\tsentence\tlabel\na\tb\tc\n", "does not say which"),
        ("p.tsv", "hot\tcold\nup\tdown\n", "'hot', 'cold'.*--no-header.*--columns hot cold"),
        ("p.txt", "cat chat\ndog chien\n", "'cat', 'chat'.*--no-header"),
        ("p.json", '{"a": "b", "a": "c"}', "repeats a key"),
        ("p.jsonl", '{"input": "a", "output": "b"}\n{oops}', "line 2 is not valid JSON"),
        ("p.xlsx", "input,output", "not an xlsx workbook"),
        ("p.csv", "word,opposite\nhot,cold\ninput,output\nup,down\n", "does not say which"),
        ("p.csv", "word,opposite\noutput,input\nup,down\n", "does not say which"),
        ("p.csv", "Pairs, second try\nword,opposite\nup,down\n", "does not say which"),
        ("p.json", '{"hot": ["cold"], "up": ["down"]}', "columns or answers"),
        ("p.ods", "x", "Save it as .xlsx"),
        ("p.csv", "input,output\na,b".encode("utf-16-le"), "NUL byte, as UTF-16"),
        ("p.csv", "x,y\nup,down\n# hot,cold\nbig,small\n", "line 3.*could be a comment"),
        ("p.csv", "a;b,c\nd;e,f\n", "separator could be"),
        ("p.csv", "1,2\n2,3\n3,4\n", "line 1.*--no-header"),
        ("p.csv", ",capital\nFrance,Paris\nItaly,Rome\n", "does not say which"),
        ("p.csv", "x,y\na,b\nc,d\nTotal,2\n", "could be a total"),
        ("p.csv", "x;y\na;1,5\nc;4\nTotal;5,5\n", "could be a total"),
        ("p.csv", "x,y\na,#N/A\n", "line 2.*spreadsheet error #N/A"),
        pytest.param("p.csv", "x,y\na," + "x" * 200_000, "line 2 .* a cell of more than", id="long"),
        pytest.param("p.json", "[" * 100_000, "nested too deeply", id="deep"),
        ("p.json", '[{"input": "a", "Input": "z", "output": "b"}]', "given twice"),
        ("p.json", '[{"input": "\\ud83d", "output": "b"}]', "middle of a character"),
        ("p.json", '{"input": ["a", "b"], "output": ["c"]}', "differ in length"),
        ("p.pdf", "x", "must end in"),
    ],
)
def test_errors_name_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


def test_no_pair_is_lost_or_cut_in_the_wrong_place(tmp_path):
    assert read(tmp_path, "p.csv", "Name;Preis, EUR\nApfel;1,50\n", columns=("name", "Preis, EUR")) == [
        ("Apfel", "1,50")
    ]
    assert read(tmp_path, "p.json", '[{"input": "input", "output": "output"}]') == [("input", "output")]
    assert read(tmp_path, "p.csv", "x,y\na,b\ninput,output\n", columns=("x", "y"))[1] == ("input", "output")
    with pytest.raises(ValueError, match="must have two columns, and line 1"):
        read(tmp_path, "p.csv", "a,\nb,c\n", header=False)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", "sep=:\r\nx:y\r\n007:thé\r\nup:down\r\n"),
        ("p.csv", "x,y,,\r007,thé,,\rup,down,,\r"),
        ("p.csv", "x,y\n\xa0007\u200b,the\u0301\xa0\nup,down\n"),
        ("p.csv", 'x,y\n="007",thé\n"=""up""",down\n'),
        ("p.csv", ",x,y\n0,007,thé\n1,up,down\n"),
        ("p.csv", "Unnamed: 0,x,y\n0,007,thé\n1,up,down\n"),
        ("p.csv", "\ufeffinput,output\n007,thé\n\ufeffinput,output\nup,down\n"),
        ("p.csv", "# by me, today\ninput,output\n007,thé\n# more\nup,down\n"),
        ("p.txt", "| input | output |\n|---|---|\n| 007 | thé |\n| up | down |\n"),
        ("p.json", '["007", "thé"]\n["up", "down"]\n'),
        ("p.jsonl", '[["007", "thé"],\n["up", "down"]]\n'),
        ("p.json", '{"x": {"0": "007", "1": "up"}, "y": {"1": "down", "0": "thé"}}'),
    ],
)
def test_other_spellings_of_the_same_pairs(tmp_path, name, content):
    assert read(tmp_path, name, content) == [("007", "thé"), ("up", "down")]


def test_pairs_that_only_look_like_something_else(tmp_path):
    content = 'x,y\n#fff,\u2126\n="# a",="#N/A"\n1\xa0000,x\ntotal,5\n'
    assert read(tmp_path, "p.csv", content) == [
        ("#fff", "\u2126"),
        ("# a", "#N/A"),
        ("1\xa0000", "x"),
        ("total", "5"),
    ]
    assert read(tmp_path, "p.csv", "x,y\n# A,a\n# B,b\n") == [("# A", "a"), ("# B", "b")]
    assert read(tmp_path, "p.csv", "sep=,\n1;2,3\n", header=False) == [("1;2", "3")]
    assert read(tmp_path, "p.csv", "2019,2020\n1,2\n", columns=("2019", "2020")) == [("1", "2")]
    assert read(tmp_path, "p.json", '{"output": "input", "a": "b"}') == [("output", "input"), ("a", "b")]
    assert read(tmp_path, "p.json", '{"input": "a", "output": "b"}') == [("a", "b")]
    assert read(tmp_path, "p.json", '[["input", "output"]]', header=False) == [("input", "output")]


def test_a_path_may_start_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    pairs = read(tmp_path, "p.csv", "x,y\na,b\n")
    assert icl.TextTask.from_file("~/p.csv").pairs == pairs


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in [("input", "output"), *rows]:
        book.active.append(row)
    return book


def saved(book, *edits):
    """A workbook's bytes, with replacements in its XML."""
    plain, edited = io.BytesIO(), io.BytesIO()
    book.save(plain)
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(edited, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            part = source.read(name).decode().replace("<v></v>", "<v />").replace("<v/>", "<v />")
            for old, new in edits:
                part = part.replace(old, new)
            target.writestr(name, part)
    return edited.getvalue()


def test_formulas_give_their_saved_results(tmp_path):
    book = workbook(("a", "b"), ("=1-1", "=2-2"), ("c", "d"))
    zeros, calculated = ("<v />", "<v>0</v>"), ('fullCalcOnLoad="1"', "")
    assert read(tmp_path, "p.xlsx", saved(book, zeros, calculated)) == [("a", "b"), ("0", "0"), ("c", "d")]
    assert read(tmp_path, "p.xlsx", saved(book, ("><f>", ' t="str"><f>'))) == [("a", "b"), ("c", "d")]
    for content in (saved(book), saved(book, zeros)):
        with pytest.raises(ValueError, match=r"row 3.*formula with no saved result"):
            read(tmp_path, "p.xlsx", content)


def test_workbook_cells_read_as_they_are_shown(tmp_path):
    book = workbook((2.5, 1.005), (0.00001, "a_x000D_\nb"), (-7, 0.1 + 0.2))
    for cell, number_format in {"A2": "0", "B2": "0.00", "A4": "000"}.items():
        book.active[cell].number_format = number_format
    assert read(tmp_path, "p.xlsx", saved(book)) == [("3", "1.01"), ("0.00001", "a\nb"), ("-007", "0.3")]
    with pytest.raises(ValueError, match=r"row 2.*spreadsheet error #REF!"):
        read(tmp_path, "p.xlsx", saved(workbook(("a", "#REF!"))))
    with pytest.raises(ValueError, match="damaged"):
        read(tmp_path, "p.xlsx", saved(book, ("</sheetData>", "")))


def test_a_hidden_sheet_never_wins_over_a_visible_one(tmp_path):
    book = workbook(("a", "b"))
    hidden = book.copy_worksheet(book.active)
    hidden["A2"], hidden.sheet_state = "old", "hidden"
    assert read(tmp_path, "p.xlsx", saved(book)) == [("a", "b")]
    assert read(tmp_path, "p.xlsx", saved(book), sheet=hidden.title) == [("old", "b")]
    book.active["A1"] = "word"
    with pytest.raises(ValueError, match="Choose with sheet="):
        read(tmp_path, "p.xlsx", saved(book))


def test_size_limits(tmp_path, monkeypatch):
    with (tmp_path / "p.csv").open("wb") as file:
        file.truncate(pair_files.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="larger than the limit of 200 MB"):
        icl.TextTask.from_file(tmp_path / "p.csv")
    monkeypatch.setattr(pair_files, "MAX_UNPACKED_BYTES", 2**20)
    with pytest.raises(ValueError, match="unpacks to more than"):
        read(tmp_path, "p.xlsx", saved(workbook(("a", "b")), ("<sheetData>", "<sheetData>" + " " * 2**20)))


def test_ragged_records_take_memory_in_proportion_to_the_file(tmp_path):
    content = json.dumps([{"input": "a", "output": "b", f"note {i}": "c"} for i in range(2000)])
    read(tmp_path, "p.json", '[["a", "b"]]')  # so that imports are not counted
    tracemalloc.start()
    try:
        assert read(tmp_path, "p.json", content) == [("a", "b")] * 2000
        assert tracemalloc.get_traced_memory()[1] < 100 * len(content)
    finally:
        tracemalloc.stop()


CATS = [("cat", "cats"), ("dog", "dogs")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", "label,text\ncats,cat\ndogs,dog\n"),
        ("p.csv", "Answer,id,Question\ncats,1,cat\ndogs,2,dog\n"),
        ("p.json", [{"completion": y, "prompt": x} for x, y in CATS]),
        (
            "p.json",
            {"name": "p", "keywords": ["w"], "examples": [{"input": x, "target": y} for x, y in CATS]},
        ),
        ("p.json", {"examples": [{"input": x, "target_scores": {"no": 0, y: 1}} for x, y in CATS]}),
        ("p.json", {"prompt_templates": ["{}"], "samples": [{"subject": x, "object": y} for x, y in CATS]}),
        (
            "p.json",
            {
                "Positive Examples": [{"input": "a", "output": "b"}],
                "Instances": [{"id": "1", "input": x, "output": [y]} for x, y in CATS],
            },
        ),
    ],
)
def test_public_layouts_are_read_by_name(tmp_path, name, content):
    assert read(tmp_path, name, content if isinstance(content, str) else json.dumps(content)) == CATS


def test_lists_without_a_header(tmp_path):
    assert read(tmp_path, "p.txt", "cat cats\ndog dogs\n", header=False) == CATS
    assert read(tmp_path, "p.txt", "a cat\tcats\nthe dog\tdogs\n", header=False)[0] == ("a cat", "cats")


def test_quotation_marks_between_tabs_are_text(tmp_path):
    pairs = [('"great" is too kind', "0"), ('"', "1"), ('"so"', "1"), ('5" long', "0")]
    assert read(tmp_path, "p.tsv", "\n".join(["sentence\tlabel", *map("\t".join, pairs)])) == pairs


def test_frames_datasets_and_parquet(tmp_path):
    import datasets

    frame = pd.DataFrame({"label": [1, 0], "text": ["good", "bad"]})
    assert icl.TextTask(frame).pairs == [("good", "1"), ("bad", "0")]
    assert icl.TextTask.from_table(frame, columns=("label", "text")).pairs[0] == ("1", "good")
    named = datasets.Dataset.from_pandas(frame).cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    named.to_parquet(tmp_path / "p.parquet")
    assert (
        icl.TextTask(named).pairs
        == icl.TextTask.from_file(tmp_path / "p.parquet").pairs
        == [("good", "yes"), ("bad", "no")]
    )
    with pytest.raises(ValueError, match="record 2, the 'label' cell is empty"):
        icl.TextTask(named.map(lambda row: {"label": row["label"] or -1}))
    with pytest.raises(ValueError, match=r"Cannot read .*q\.parquet"):
        read(tmp_path, "q.parquet", "input,output")


@pytest.mark.parametrize("fields", [["premise", "hypothesis"], "Premise,hypothesis"])
def test_several_inputs_and_answers(tmp_path, fields):
    records = [{"hypothesis": "b", "premise": "a", "label": ["yes", "true"]}]
    [(given, wanted)] = read(tmp_path, "p.json", json.dumps(records), columns=(fields, "label"))
    assert given.parts == {"premise": "a", "hypothesis": "b"} and wanted.each == ("yes", "true")


def test_quotation_marks_after_a_space_are_text_between_tabs_and_spaces(tmp_path):
    pairs = [('"great is kind', "0"), ("ok", "1"), ('fine"', "1")]
    assert read(tmp_path, "a.tsv", "text\tlabel\n" + "".join(f" {x}\t{y}\n" for x, y in pairs)) == pairs
    assert read(tmp_path, "a.txt", 'cat chat\n" "\n', header=False) == [("cat", "chat"), ('"', '"')]


def test_a_first_list_of_known_names_is_asked_about(tmp_path):
    content = json.dumps([["label", "text"], ["pos", "good"]])
    with pytest.raises(ValueError, match="--columns text label"):
        read(tmp_path, "a.json", content)
    assert read(tmp_path, "a.json", content, columns=("text", "label")) == [("good", "pos")]
    assert len(read(tmp_path, "a.json", content, header=False)) == 2


def test_tables_keep_their_labels_and_names_as_shown(tmp_path):
    import datasets

    frame = pd.DataFrame({"First": ["a"], "Second": ["b"], "label": pd.Series([0.1], dtype="float32")})
    frame.to_parquet(tmp_path / "a.parquet")
    columns = (["first", "second"], "label")
    expected = [("First: a\nSecond: b", "0.1")]
    assert icl.TextTask.from_table(frame, columns=columns).pairs == expected
    assert icl.TextTask.from_file(tmp_path / "a.parquet", columns=columns).pairs == expected
    classes = datasets.Sequence(datasets.ClassLabel(names=["no", "yes"]))
    dataset = datasets.Dataset.from_dict({"text": ["a"], "label": [[1, 0]]}).cast_column("label", classes)
    assert icl.TextTask.from_table(dataset).pairs[0][1].each == ("yes", "no")
    scored = json.dumps([{"input": "a", "target_scores": {"b": 1, "c": None}}])
    assert read(tmp_path, "a.json", scored) == [("a", "b")]
