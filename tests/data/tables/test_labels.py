import json
import random

import numpy as np
import pandas as pd
import pytest
from datasets import ClassLabel, Dataset, List


def create_frame(columns):
    row_count = max(len(cells) for cells in columns.values() if not isinstance(cells, str))
    return pd.DataFrame({"text": [f"row {index}" for index in range(row_count)]} | columns)


@pytest.fixture
def prepare_columns(run_prepare):
    """Prepare the given label columns beside a generated text column."""
    return lambda columns, **options: run_prepare(create_frame(columns), text="text", **options)


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"joy": [1, 1, 0], "sad": [0, 1, 0]}, {}),
        ({"joy": [0.33, 3, 0], "sad": [0, 0.1, 0]}, {"labels": "JOY, sad"}),
        ({"joy": [2, 5, 1], "sad": [1, 3, 1]}, {"labels": ["joy", "sad"], "label_threshold": 1}),
        ({"joy": ["x", "X", ""], "sad": ["", "x", ""]}, {"labels": "joy,sad", "blank_labels": "none"}),
        ({"joy": ["TRUE", "yes", "No"], "sad": [False, True, False]}, {"labels": "[js]*"}),
        ({"labels": ["joy", "sad; Joy.", ""]}, {"blank_labels": "none"}),
        ({"y": ["['joy']", '["sad", "joy"]', "[]"]}, {"labels": "y"}),
        ({"y": [["joy"], ["sad", "joy"], []]}, {"labels": "y"}),
        ({"y": ["0", "1,0", "[]"]}, {"labels": "y", "label_names": "joy,sad"}),
        ({"y": ["0", "1 0", "()"]}, {"labels": "y", "label_names": ["joy", "sad"]}),
        ({"y": [[1, 0], [1, 1], [0, 0]]}, {"labels": "y", "label_names": "joy,sad"}),
        ({"joy": [1, 1, -1], "sad": [-1, 1, -1]}, {"blank_labels": "none", "labels": "joy,sad"}),
        ({"y": ["joy", '{"choices": ["sad", "joy"]}', ""], "annotation_id": [4, 5, 6]}, {"labels": "y"}),
        ({"y": ["{joy}", "{joy,sad}", "{}"]}, {"labels": "y"}),
        ({"y": ["joy", "joy/sad", "[]"]}, {"labels": "y", "label_separator": "/"}),
        ({"y": ["hap", "exc; sad", "xxx"]}, {"labels": "y", "rename": {"HAP": "joy", "exc": "joy", "xxx": ""}}),
    ],
)
def test_label_formats_give_equal_sets(prepare_columns, columns, options):
    prepared = prepare_columns(columns, **options)
    assert (prepared.schema.labels, prepared.schema.groups) == (["joy", "sad"], {})
    assert prepared.get_column("labels") == [{"joy"}, {"joy", "sad"}, set()]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"a": ["joy", "sad", "fear"], "b": ["sad", "", ""]}, [{"joy", "sad"}, {"sad"}, {"fear"}]),
        ({"a": ["joy", "", "joy"], "b": ["", "sad", "sad"]}, [{"joy"}, {"sad"}, {"joy", "sad"}]),
    ],
)
def test_several_name_columns_share_labels(prepare_columns, columns, expected):
    assert prepare_columns(columns, labels="a,b").get_column("labels") == expected


def test_group_prefix_is_added_only_to_colliding_names(prepare_columns):
    columns = {"mood": ["neutral", "sad", "sad"], "score": [0, -1.5, 2], "ask": [1, 0, 0]}
    prepared = prepare_columns(columns, labels="ask", one_of="mood", sign_of="score")
    assert prepared.schema.groups == {
        "mood": ["mood:neutral", "sad"],
        "score": ["negative", "score:neutral", "positive"],
    }
    expected = [{"ask", "mood:neutral", "score:neutral"}, {"sad", "negative"}, {"sad", "positive"}]
    assert prepared.get_column("labels") == expected


def test_label_ids_sort_numerically(prepare_columns):
    assert prepare_columns({"y": [10, 2, 1]}, one_of="y").schema.labels == ["1", "2", "10"]


def test_label_only_in_test_is_kept_and_reported(prepare_columns):
    prepared = prepare_columns({"y": ["joy", "joy", "awe"], "split": ["Train", "dev", "TEST"]}, labels="y")
    assert prepared.get_column("labels") == [{"joy"}, {"joy"}, {"awe"}]
    assert "no train row has them: 'awe'" in prepared.notes


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"a": [1, 5, 2], "b": [1, 1, 3]}, {"labels": "a,b"}, "'a' runs from 1 to 5.*`label_threshold"),
        ({"a": [1, None, 0], "b": [1, 0, 0]}, {"labels": "a,b"}, "row 2, column 'a': the empty cell"),
        ({"a": ["1", "o", "0"], "b": [1, 0, 0]}, {"labels": "a,b"}, "row 2, column 'a': 'o' is not a number"),
        ({"a": ["ja", "nein", "ja"], "b": ["ja"] * 3}, {"labels": "a,b"}, "'ja' is not a number"),
        ({"a": [1, 1, 0, 2], "b": [1, 0, 0, 1]}, {"labels": "a,b"}, "row 4.*total row"),
        ({"y": ["a", "", "b"]}, {"one_of": "y"}, "row 2.*not exactly one"),
        ({"y": ["a", "a,b", "b"]}, {"one_of": "y"}, "row 2.*not exactly one"),
        ({"y": [0, 1, 2]}, {"labels": "y", "label_names": "a,b"}, "row 3.*not among the 2 label names"),
        ({"y": [f"w{index}" for index in range(1001)]}, {"labels": "y"}, "1001 different labels"),
        ({"y": [0, 1, 1]}, {"labels": "y", "features": {"f": "y"}}, "both an input and a label"),
        ({"emotion": ["a", "b", "a"], "irony": [0, 1, 1]}, {}, "unclear.*`labels"),
        ({"a": [0, 1, 1, 0], "b": [1, 0, 1, 7]}, {}, "row 4, column 'b'.*unclear.*`labels"),
        ({"y": [{f"w{index}": 1} for index in range(1001)]}, {"labels": "y"}, "at most 1000"),
        ({"a": [1, 0.5, 0.5, 0.5, 0], "b": [1, 0, 0, 0, 0]}, {"labels": "a,b"}, "row 2.*unlike the other"),
        ({"a": ["low", "no", "high"], "b": ["no", "mid", "low"]}, {"labels": "a,b"}, "'high' is not a number"),
        ({"y": ["0,5", "0,25", "0"]}, {"labels": "y"}, "two labels or an intensity"),
        ({"y": ["joy", "sad", "joy and sad"]}, {"labels": "y"}, "`label_separator=' and '"),
        ({"y": [{"a": 1}, {"b": 1}, {}]}, {"labels": "y", "label_names": "a,c"}, "row 2.*rates 'b'"),
        ({"label": [-1, 0, 1]}, {}, "unclear.*`one_of"),
        ({"y": ["a", "", "b"]}, {"labels": "y"}, "row 2.*`blank_labels"),
        ({"y": ["a", "N/A", "b"]}, {"labels": "y"}, "row 2.*`blank_labels"),
        ({"a": ["x", "", ""], "b": ["", "x", ""]}, {"labels": "a,b"}, "row 3.*`blank_labels"),
        ({"a": [1, -1, 1], "b": [1, 0, 0]}, {"labels": "a,b"}, "row 2.*only 1 and -1.*`blank_labels"),
        ({"y": [0, 1, 2, -1]}, {"one_of": "y"}, "row 4.*may be a label, or mean unrated"),
        ({"a": [1, 99, 0], "b": [1, 0, 0]}, {"labels": "a,b", "label_threshold": 0}, "row 2.*code for a missing"),
        ({"a": [1, 2, 0], "b": [1, 0, 0]}, {"labels": "a,b"}, "row 2.*unlike the other"),
        ({"a": [1, 9, 9, 9, 0], "b": [1, 0, 0, 9, 0]}, {"labels": "a,b"}, "row 2.*unlike the other"),
        ({"a": [1, 0, 0, 1, "maybe"]}, {"labels": "a"}, "row 5.*not 0 or 1"),
        ({"y": ["A", "N", "A:N"]}, {"labels": "y"}, "row 3.*`label_separator=':'"),
        ({"y": ["joy", "sad", "joy sad"]}, {"labels": "y"}, "row 3.*`label_separator=' '"),
        ({"y": ["[1, 0, 0]", "[0, 1]", "[0, 0, 1]"]}, {"labels": "y"}, "row 1.*equally long"),
        ({"y": ["[3, 0, 0]", "[0, 2, 1]", "[0, 0, 3]"]}, {"labels": "y"}, "row 1.*`label_threshold"),
        ({"y": ["[1, 0]", "[0, 1]", "[1, 1]"]}, {"labels": "y", "label_names": "a,b,c"}, "rates 2 labels"),
        ({"y": ["[1, 0]", "[0, 1]", "[1, 1]"]}, {"one_of": "y"}, "row 3.*not exactly one"),
        ({"y": ["a", "b", "a"]}, {"labels": "y", "rename": {"c": "a"}}, "`rename` names 'c'"),
        ({"y": ["a", "b", "a"]}, {"labels": "y", "soft_labels": True}, "needs a value from 0 to 1"),
        ({"y": ["[0, 1]", "[0.9, 0.4]", "[1, 0]"]}, {"one_of": "y", "soft_labels": True}, "row 2.*add up to 1"),
        ({"y": ["#joy", "#joy #fear", "#sad"]}, {"labels": "y"}, "row 2.*`label_separator=' '"),
        ({"y": ["__label__a __label__b", "__label__c"]}, {"labels": "y"}, "row 1.*`label_separator=' '"),
        ({"a": [0, 3, 1], "b": [2, 0, 0]}, {"labels": "a,b", "soft_labels": True}, "is not from 0 to 1"),
        ({"labels": ["", "", ""]}, {"blank_labels": "none"}, "No row .* has a label: the column 'labels' is empty"),
        (
            {"labels": [None] * 3},
            {"blank_labels": "unknown", "label_descriptions": {"joy": "Glad."}},
            "No row .* has a label",
        ),
        ({"labels": "", "y": list("aba")}, {"labels": "labels", "one_of": "y"}, "the column 'labels' is empty"),
    ],
)
def test_ambiguous_labels_raise(prepare_columns, columns, options, message):
    with pytest.raises(ValueError, match=message):
        prepare_columns(columns, **options)


@pytest.mark.parametrize(
    "cell",
    [
        *("['joy', 'sad'", "[['joy'], ['sad']]", "array(['joy'], dtype=object)", 'c("joy", "sad")', "[np.str_('joy')]"),
        *("joy (0.8)", "joy:0.8;sad:0.2", "2/3", "0.33", "#REF!", '[{"label": "joy"}]', '{"tags": ["joy"]}'),
        *("{'joy': __import__('os').getcwd()}", '{"joy": "high"}', "[" * 5000 + "]" * 5000),
    ],
    ids=lambda cell: cell[:30],
)
@pytest.mark.parametrize("flag", ["labels", "one_of"])
def test_serialized_structure_is_never_a_label_name(prepare_columns, cell, flag):
    with pytest.raises(ValueError, match=r"row [12], column 'y'"):
        prepare_columns({"y": ["joy", cell, "sad"]}, **{flag: "y"})


def test_names_with_punctuation_are_kept(prepare_columns):
    names = ["Other (please specify)", "Agree/Support", "don't know", "web 2.0", "f(x)"]
    assert prepare_columns({"y": names[:4]}, labels="y").get_column("labels") == [{name} for name in names[:4]]
    prepared = prepare_columns({"y": names}, labels="y", label_names=names)
    assert prepared.get_column("labels") == [{name} for name in names]


@pytest.mark.parametrize("separator", [", ", ",", ";", " | "])
def test_declared_names_may_contain_separators(prepare_columns, write_file, separator):
    names = ["Sad", "Sad, but hopeful", "Worried (money, time; safety)", "(Other) yes, no"]
    label_lists = [names, names[::-1], names[1:2], names[2:], names[:1]]
    name_file = str(write_file("names, v2.txt", "\n".join(names)))
    prepared = prepare_columns({"y": list(map(separator.join, label_lists))}, labels="y", label_names=name_file)
    assert prepared.get_column("labels") == list(map(set, label_lists))


NAMES = ["joy", "have fun", "how_long", "sad"]
LIST_FORMATS = [
    *(";".join, ", ".join, " | ".join, str, json.dumps, list),
    lambda names: str(np.array(names)),
    lambda names: str(set(names)),
    lambda names: str(tuple(names)),
    lambda names: json.dumps({"choices": names}),
]
VECTOR_FORMATS = [
    *(str, list),
    lambda vector: str(np.array(vector, float)),
    lambda vector: " ".join(map(str, vector)),
    lambda vector: str(tuple(vector)),
]
DICT_FORMATS = [dict, str, json.dumps]


def iter_label_encodings(ratings):
    """Yield the columns and options of each way to write `ratings`, which are rows of 1, 0 and -1 for unrated."""
    names = NAMES[: len(ratings[0])]
    for marker in (-1, -100, "NA", ""):
        columns = {
            name: [marker if value < 0 else value for value in column]
            for name, column in zip(names, np.transpose(ratings), strict=True)
        }
        yield columns, {"labels": names, "blank_labels": "unknown" if marker == "" else None}
    for serialize in VECTOR_FORMATS:
        yield {"y": list(map(serialize, ratings))}, {"label_names": names}
    for serialize in DICT_FORMATS:
        yield {"y": [serialize(dict(zip(names, row, strict=True))) for row in ratings]}, {}
    if np.min(ratings) < 0:
        return
    id_lists = [np.flatnonzero(row).tolist() for row in ratings]
    name_lists = [[names[label_id] for label_id in label_ids] for label_ids in id_lists]
    for serialize in LIST_FORMATS:
        yield {"y": list(map(serialize, name_lists))}, {"blank_labels": "none"}
    for serialize in VECTOR_FORMATS:
        yield {"y": list(map(serialize, id_lists))}, {"label_names": names, "blank_labels": "none"}
    yield {"y": [dict.fromkeys(row, True) for row in name_lists]}, {}
    yield {"y": ["".join(map(str, row)) for row in ratings]}, {"label_names": names}


@pytest.mark.parametrize("seed", range(6))
def test_random_sets_round_trip_or_raise_in_every_encoding(run_prepare, write_file, seed):
    generator = random.Random(seed)
    values = [0, 0, 1, 1, -1] if seed % 2 else [0, 0, 1, 1]
    ratings = [generator.choices(values, k=2 + seed // 2) for _ in range(generator.randint(8, 20))]
    expected = {
        str(index): [{name for name, rating in zip(NAMES, row, strict=False) if rating == value} for value in (1, -1)]
        for index, row in enumerate(ratings)
        if max(row) >= 0
    }
    successes = []
    for columns, options in iter_label_encodings(ratings):
        source = create_frame(columns)
        if generator.random() < 0.5:
            source = write_file("a.csv", source.to_csv(index=False))
        try:
            rows = run_prepare(source, **{"labels": "y"} | options).rows
        except ValueError as error:
            successes.append(False)
            assert "--" in str(error)
        else:
            successes.append(True)
            actual = {row_id: [row["labels"], row.get("unrated", set())] for row_id, row in rows.items()}
            assert actual == expected, columns
    assert np.mean(successes) > 0.9


def test_blank_group_is_unrated_and_fully_unrated_row_is_counted(prepare_columns):
    columns = {"mood": ["joy", "sad", "", "xxx", "joy"], "act": ["ask", "", "", "tell", "tell"], "split": "test"}
    prepared = prepare_columns(columns, one_of="mood,act", blank_labels="unknown", rename={"xxx": None})
    assert {row_id: (row["labels"], row["unrated"]) for row_id, row in prepared.rows.items()} == {
        "0": ({"joy", "ask"}, set()),
        "1": ({"sad"}, {"ask", "tell"}),
        "3": ({"tell"}, {"joy", "sad"}),
        "4": ({"joy", "tell"}, set()),
    }
    assert "no label is rated: 1." in prepared.notes


def test_one_hot_vectors_form_a_group(prepare_columns):
    prepared = prepare_columns({"y": ["[1, 0]", "[0, 1]", "[1, 0]"]}, one_of="y", label_names="sad,joy")
    assert prepared.schema.groups == {"y": ["sad", "joy"]}
    assert prepared.get_column("labels") == [{"sad"}, {"joy"}, {"sad"}]


def test_soft_labels_are_stored_with_thresholded_labels(prepare_columns):
    columns = {"joy": [0.75, 0.25, -1], "sad": [0, 1, 0.5], "act": list("ppq")}
    prepared = prepare_columns(columns, labels="joy,sad", one_of="act", soft_labels=True, label_threshold=0.5)
    assert prepared.get_column("labels") == [{"joy", "p"}, {"sad", "p"}, {"q"}]
    assert prepared.get_column("unrated") == [set(), set(), {"joy"}]
    assert prepared.get_column("shares") == [[0.75, 0, 1, 0], [0.25, 1, 1, 0], [0, 0.5, 0, 1]]


@pytest.mark.parametrize(
    ("rename", "expected"),
    [
        ({}, {"0": ({"a"}, [0.4, 0.3, 0.3]), "1": ({"c"}, [0.1, 0.1, 0.8]), "2": ({"b"}, [0.2, 0.6, 0.2])}),
        ({"c": "b"}, {"0": ({"b"}, [0.4, 0.6]), "1": ({"b"}, [0.1, 0.9]), "2": ({"b"}, [0.2, 0.8])}),
        ({"c": None}, {"0": ({"a"}, [4 / 7, 3 / 7]), "2": ({"b"}, [0.25, 0.75])}),
    ],
)
def test_group_soft_labels_sum_to_one_and_argmax_is_label(prepare_columns, rename, expected):
    columns = {"y": ["[0.4, 0.3, 0.3]", "[0.1, 0.1, 0.8]", "[0.2, 0.6, 0.2]"], "split": ["train", "test", "dev"]}
    rows = prepare_columns(columns, one_of="y", label_names="a,b,c", soft_labels=True, rename=rename).rows
    actual = {row_id: (row["labels"], row["shares"]) for row_id, row in rows.items()}
    assert actual == {row_id: (labels, pytest.approx(values)) for row_id, (labels, values) in expected.items()}


@pytest.mark.parametrize("comma", ["\N{IDEOGRAPHIC COMMA}", "\N{ARABIC COMMA} "])
def test_non_latin_commas_separate_labels(prepare_columns, comma):
    prepared = prepare_columns({"y": [f"a{comma}b", "a", "c"]}, labels="y")
    assert prepared.get_column("labels") == [{"a", "b"}, {"a"}, {"c"}]


def test_only_binary_column_named_train_is_split_column(prepare_columns):
    with pytest.raises(ValueError, match=r"column 'train'.*`resplit"):
        prepare_columns({"y": list("pqpq"), "train": [1, 1, 1, 0]}, labels="y")
    assert prepare_columns({"bus": [0, 1, 0, 1], "train": [1, 1, 1, 0]}).schema.labels == ["bus", "train"]


def test_inference_includes_binary_columns_with_gaps(prepare_columns):
    columns = {"a": [1, 0, "NA"], "b": ["0.00", "1e0", "\u22121"], "c": ["yes", "no", "no"]}
    assert prepare_columns(columns).schema.labels == ["a", "b", "c"]


def test_described_label_without_rows_is_added_only_to_listed_labels(prepare_columns):
    descriptions = {"Joy": "Glad.", "awe": "Amazed."}
    schema = prepare_columns({"y": ["joy", "sad", "joy"]}, one_of="y", label_descriptions=descriptions).schema
    assert schema.groups == {"y": ["joy", "sad", "awe"]}
    assert schema.descriptions == {"joy": "Glad.", "awe": "Amazed."}
    prepared = prepare_columns({"joy": [1, 0, 1]}, label_descriptions=descriptions)
    assert prepared.schema.descriptions == {"joy": "Glad."}
    assert "left out: 'awe'" in prepared.notes


def create_class_dataset(label_names, class_names, *, is_list=False, prefix="row"):
    class_ids = [class_names.index(name) for name in label_names]
    columns = {
        "id": [f"{prefix} {index}" for index in range(len(class_ids))],
        "text": [f"{prefix} {index} is {name}" for index, name in enumerate(label_names)],
        "y": [[class_id] for class_id in class_ids] if is_list else class_ids,
    }
    feature = ClassLabel(names=class_names)
    return Dataset.from_dict(columns).cast_column("y", List(feature) if is_list else feature)


@pytest.mark.parametrize("is_list", [False, True])
@pytest.mark.parametrize("options", [{}, {"label_names": "awe,joy,fear,anger"}], ids=str)
@pytest.mark.parametrize("test_classes", [["joy", "anger", "fear"], ["joy", "awe"]])
def test_each_file_uses_its_own_class_ids(tmp_path, run_prepare, is_list, options, test_classes):
    for split, class_names in {"train": ["anger", "fear", "joy"], "test": test_classes}.items():
        dataset = create_class_dataset(class_names * 2, class_names, is_list=is_list, prefix=split)
        dataset.to_parquet(tmp_path / "source" / f"{split}.parquet")
    prepared = run_prepare(tmp_path / "source", **options)
    assert len(prepared.rows) == 6 + 2 * len(test_classes)
    assert all(row["labels"] == {row["text"].split()[-1]} for row in prepared.rows.values())
    assert bool(prepared.schema.groups) != is_list


@pytest.mark.parametrize("options", [{}, {"labels": "y"}, {"one_of": "y"}], ids=str)
def test_scalar_class_label_is_single_label(run_prepare, options):
    dataset = create_class_dataset(["joy", "sad", "joy", "sad"], ["sad", "joy"])
    assert run_prepare(dataset, **options).schema.groups == {"y": ["sad", "joy"]}


def test_binary_class_label_columns_are_ratings(run_prepare):
    dataset = Dataset.from_pandas(create_frame({"joy": [1, 1, 0], "sad": [1, 0, 1]}))
    dataset = dataset.cast_column("joy", ClassLabel(names=["no", "yes"]))
    dataset = dataset.cast_column("sad", ClassLabel(names=["True", "False"]))
    assert run_prepare(dataset, labels="joy,sad").get_column("labels") == [{"joy"}, {"joy", "sad"}, set()]


@pytest.mark.parametrize(
    ("column", "values"),
    [("answer", ["accept", "reject"]), ("verdict", ["correct", "wrong"]), ("applies", [True, False])],
)
def test_verdict_per_input_and_label_raises(run_prepare, column, values):
    texts = [f"row {index // 2}" for index in range(8)]
    frame = pd.DataFrame({"text": texts, "y": ["joy", "sad"] * 4, column: values * 4})
    with pytest.raises(ValueError, match=f"row 2, column '{column}'.*rejects the row's annotation"):
        run_prepare(frame, labels="y")


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("answer", ["accept", "ignore"]),
        ("AssignmentStatus", ["Approved", "Rejected"]),
        ("was_cancelled", [False, True]),
        ("verdict", ["correct", "incorrect"]),
        ("accepted", [True, False]),
        ("Review status", ["approved", "rejected"]),
    ],
)
def test_withdrawn_annotation_raises(prepare_columns, column, values):
    with pytest.raises(ValueError, match=f"row 2, column '{column}'"):
        prepare_columns({"y": list("abab"), column: values * 2}, labels="y")
    assert len(prepare_columns({"y": list("abab"), column: values[:1] * 4, "loan": values * 2}, labels="y").rows) == 4


def test_duplicates_with_contradicting_labels_are_counted(run_prepare):
    frame = pd.DataFrame({"text": list("aabbcd"), "y": ["joy", "sad", "joy", "joy", "sad", "joy"]})
    assert "contradicting labels: 2." in run_prepare(frame, text="text", one_of="y").notes
