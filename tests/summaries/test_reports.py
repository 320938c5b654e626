import re
from html.parser import HTMLParser

import openpyxl
import pandas as pd
import pytest
from summaries.conftest import create_fields

from mmseq2set.summaries import summarize

MARKUP = '=1+1</style><script>alert("x")</script>{{ 7 * 7 }}\x01'


class Page(HTMLParser):
    """The tags of a page with their attributes, and its texts."""

    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.texts = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def find_attributes(self, class_name, attribute):
        return [values[attribute] for _, values in self.tags if class_name in values.get("class", "").split()]


def read_section(html, summary, label):
    return Page(re.search(f'<section id="label-{summary.labels.index(label)}">.*?</section>', html, re.DOTALL)[0])


def read_cells(workbook, reference):
    sheet_name, cell_range = reference.rsplit("!", 1)
    cells = workbook[sheet_name.strip("'")][cell_range]
    return [row[0].value for row in cells] if isinstance(cells, tuple) else [cells.value]


def test_html_shows_the_figures_of_the_table(reviews):
    summary = summarize(reviews, ["product", "date:month"])
    html = summary.to_html()
    section = read_section(html, summary, "anger")
    cell_titles = section.find_attributes("heat", "title")
    for row in summary.table.query("label == 'anger' and row_count > 0").itertuples():
        size = round(row.row_count / row.fraction)
        assert f"{row.row_count} of {size}; 95% interval {row.low:.1%} to {row.high:.1%}" in cell_titles
    for row in summarize(reviews, "product").table.query("label == 'anger'").itertuples():
        texts = list(filter(None, section.texts))
        assert texts[texts.index(row.product or "(blank)") + 1] == f"{row.fraction:.1%}"
    assert {example.text for example in summary.examples["anger"]} <= set(section.texts)
    assert {"Each label: emotion", "Each label: intention", "Never predicted: fear."} <= set(Page(html).texts)


def test_period_without_rows_is_a_gap_in_the_line(reviews):
    summary = summarize(reviews, "date:month")
    (path,) = read_section(summary.to_html(), summary, "joy").find_attributes("line", "d")
    runs = [[float(point.split(",")[0]) for point in run.split()] for run in path.split("M")[1:]]
    (january, february), (april,) = runs
    assert april - february == pytest.approx(2 * (february - january))


def test_small_groups_get_no_line_and_no_emphasis():
    counts = {("large", "anger"): 30, ("large", ""): 30, ("calm", ""): 100, ("tiny", "anger"): 2}
    frame = pd.DataFrame([key for key, count in counts.items() for _ in range(count)], columns=["shop", "labels"])
    html = summarize(frame.assign(date="2025-01-01"), ["shop", "date:day"]).to_html()
    assert {title.partition(";")[0] for title in Page(html).find_attributes("above", "title")} == {"30 of 60"}
    assert re.findall("<bdi>(\\w+)</bdi></span>", html) == ["calm", "large"]


def test_timeline_shows_when_each_speaker_has_a_label(calls):
    page = Page(re.search(r"<summary>a.wav</summary>.*?</details>", summarize(calls).to_html(), re.DOTALL)[0])
    lane_names = [text for text in page.texts if text[:1].isalpha()]
    assert lane_names == ["a.wav", "speaker 1", "speaker 2", "anger", "joy", "ask"]
    anger_path = [attributes["d"] for tag, attributes in page.tags if tag == "path"][2]
    assert anger_path.startswith(f"M{1000 * 10 / 51:.1f},0H{1000 * 40 / 51:.1f}")


def test_no_examples_keeps_texts_out_of_the_report(reviews, calls):
    assert "This is review" not in summarize(reviews, example_count=0).to_html()
    assert " in a.wav" not in summarize(calls, example_count=0).to_html()


def test_users_text_stays_text(tmp_path):
    columns = {MARKUP: MARKUP, "date": "2025-01-01", "text": MARKUP}
    fields = {"labels": [MARKUP], "families": {MARKUP: [MARKUP]}, "probabilities": {MARKUP: 0.9}}
    predictions = [fields | {"columns": columns}, fields | {"columns": columns | {MARKUP: "other", "date": ""}}]
    summary = summarize(predictions, [MARKUP, "date:day"], title=f"{MARKUP}\ud83d")
    for suffix in (".html", ".xlsx", ".csv"):
        summary.save(tmp_path / f"summary{suffix}")

    page = Page((tmp_path / "summary.html").read_text("utf-8"))
    assert MARKUP in page.texts
    assert not {"script", "link", "img", "iframe"} & {tag for tag, _ in page.tags}
    assert all(attributes["href"].startswith("#label-") for _, attributes in page.tags if "href" in attributes)
    workbook = openpyxl.load_workbook(tmp_path / "summary.xlsx")
    assert {cell.data_type for sheet in workbook for row in sheet for cell in row} == {"s", "n"}
    assert workbook["Examples"]["C2"].value.startswith("=1+1</style>")
    assert pd.read_csv(tmp_path / "summary.csv").iloc[0, 0] == f"'{MARKUP}"


def test_workbook_has_the_table_and_charts_of_its_figures(reviews, tmp_path):
    summary = summarize(reviews, ["product", "date:month"])
    summary.save(tmp_path / "summary.xlsx")
    table = pd.read_excel(tmp_path / "summary.xlsx", keep_default_na=False)
    pd.testing.assert_frame_equal(table, summary.table, check_dtype=False)

    workbook = openpyxl.load_workbook(tmp_path / "summary.xlsx")
    charts = workbook["Charts"]._charts
    assert len(charts) == 3 * len(summary.families)
    for chart, by in zip(charts[::2], [(), "product", "date:month"], strict=True):
        series = chart.series[0]
        actual = dict(
            zip(read_cells(workbook, series.cat.strRef.f), read_cells(workbook, series.val.numRef.f), strict=True)
        )
        rows = summarize(reviews, by, family="emotion").table
        if by:
            rows = rows[rows["label"] == read_cells(workbook, series.tx.strRef.f)[0]]
        expected = dict(zip(rows.iloc[:, 0].replace("", "(blank)"), rows["fraction"], strict=True))
        assert actual == pytest.approx(expected | ({"2025-03": None} if by == "date:month" else {}))


def test_workbook_of_timelines_counts_seconds(calls, tmp_path):
    summarize(calls).save(tmp_path / "summary.xlsx")
    sheets = pd.read_excel(tmp_path / "summary.xlsx", sheet_name=None, index_col=0)
    assert sheets["Labels"].loc["anger", "seconds"] == 32.125
    assert sheets["By group"].loc["a.wav · speaker 2", ["seconds", "anger"]].tolist() == [40, 0.75]


def test_reports_of_rows_without_any_label(tmp_path):
    rows = [create_fields([]) | {"columns": {"shop": shop, "date": "2025-01-01"}} for shop in "ab"]
    summary = summarize(rows, ["shop", "date:day"])
    assert "Never predicted: joy, anger, fear, complain, ask." in Page(summary.to_html()).texts
    summary.save(tmp_path / "summary.xlsx")
    assert pd.read_excel(tmp_path / "summary.xlsx")["fraction"].tolist() == [0] * 10
