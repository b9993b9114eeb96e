import csv
import datetime
import io
import json

import openpyxl
import pandas as pd
import pytest

import interp_icl as icl

PAIRS = [("NA", "null"), ("007", "TRUE"), ("{x}", "a, b; c"), ("café", '咖啡 "x"'), ("=1+1", "1.50")]
RECORDS = [{"Output": y, "id": i, "INPUT": x} for i, (x, y) in enumerate(PAIRS)]


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return icl.TextTask.from_file(tmp_path / name, **options).pairs


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize("header", [["input", "output"], [" Input", "OUTPUT "], ["word", "opposite"]])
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
        ("p.csv", "a,b,c\n1,2,3\n", "no columns named 'input' and 'output'"),
        ("p.csv", "input,output\na,b\nc,\n", "line 3, the 'output' cell is empty"),
        ("p.csv", "input,output\nUSA,Washington, D.C.\n", "line 2 has more cells"),
        ("p.csv", 'input,output\na,"b\nc,d\n', "quotation mark"),
        ("p.csv", "input,output,Input\na,b,c\n", "more than one column"),
        ("p.csv", "input,output\n", "no pairs"),
        ("p.csv", "", "no row with two columns"),
        ("p.csv", "input,output\ncafé,x\n".encode("cp1252"), "not UTF-8"),
        ("p.json", '[{"input": "a", "output": null}]', "record 1, the 'output' cell is empty"),
        ("p.json", '[{"input": "a", "output": ["b"]}]', "a list or an object"),
        ("p.json", '{"a": "b", "a": "c"}', "repeats a key"),
        ("p.jsonl", '{"input": "a", "output": "b"}\n{oops}', "line 2 is not valid JSON"),
        ("p.xlsx", "input,output", "not an xlsx workbook"),
        ("p.csv", "word,opposite\nhot,cold\ninput,output\nup,down\n", "line 3 could be the header or a pair"),
        ("p.csv", "word,opposite\noutput,input\nup,down\n", "line 2 could be the header or a pair"),
        ("p.csv", "Pairs, second try\nword,opposite\nup,down\n", "could be a title or the header"),
        ("p.tsv", 'input\toutput\n"\tquote\na\tb\ninch\t"\n', "quotation mark"),
        ("p.json", '{"hot": ["cold"], "up": ["down"]}', "a list or an object"),
        ("p.pdf", "x", "must end in"),
    ],
)
def test_errors_name_the_cause(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(tmp_path, name, content)


def test_no_pair_is_lost_or_cut_in_the_wrong_place(tmp_path):
    assert read(tmp_path, "p.csv", "Name;Preis, EUR\nApfel;1,50\n") == [("Apfel", "1,50")]
    assert read(tmp_path, "p.json", '[{"input": "input", "output": "output"}]') == [("input", "output")]
    assert read(tmp_path, "p.csv", "x,y\na,b\ninput,output\n", columns=("x", "y"))[1] == ("input", "output")
    with pytest.raises(ValueError, match="line 1 has only one cell"):
        read(tmp_path, "p.csv", "a,\nb,c\n", header=False)
