import base64
import json
import re
from xml.etree import ElementTree

import pytest

from mmseq2set import evaluate
from mmseq2set.cli import main
from mmseq2set.evaluation.formatting import build_report_tables, format_tables
from mmseq2set.evaluation.html_report import write_html_report


@pytest.fixture(scope="module")
def report(model, dataset):
    return evaluate(model, dataset, resamples=100)


def replace_names(report, new_names):
    text = re.sub("|".join(new_names), lambda match: json.dumps(new_names[match[0]])[1:-1], json.dumps(report))
    return json.loads(text)


def extract_plot_texts(html):
    """Return the set of text nodes of each embedded SVG."""
    images = re.findall(r'base64,([^"]*)"', html)
    return [set(ElementTree.fromstring(base64.b64decode(image)).itertext()) for image in images]


def test_page_is_self_contained_and_escapes_names(report, tmp_path):
    names = {
        "l0": "<script>alert(1)</script>",
        "l1": r"$\frac{$",
        "l2": "喜\x1b[2J",
        "mood": '"><img src=x>',
        "video": "$a^$&",
    }
    report = replace_names(report, names)
    write_html_report(report, tmp_path / "report.html", "</title><b>")
    html = (tmp_path / "report.html").read_text("utf-8")
    assert "&lt;script&gt;alert" in html
    assert not re.search("<script|<b>|<img src=x|\x1b|http(?!-equiv)", html)
    assert "\x1b" not in format_tables(build_report_tables(report))
    plots = extract_plot_texts(html)
    assert len(plots) == 7
    assert {names["l0"], names["l1"], names["video"]} <= plots[-1]


def test_long_label_names_stay_distinct_in_plots(report, tmp_path):
    names = {
        "l0": "customer_complaint_about_delivery_late",
        "l1": "customer_complaint_about_delivery_damaged",
        "l2": "customer_question_first_about_the_invoice",
        "l3": "customer_question_other_about_the_invoice",
    }
    write_html_report(replace_names(report, names), tmp_path / "report.html")
    _, f1_plot, _, _, cooccurrence_plot, *_ = extract_plot_texts((tmp_path / "report.html").read_text("utf-8"))
    for texts in (f1_plot, cooccurrence_plot):
        assert len({text for text in texts if text.startswith("customer")}) == 4


def test_file_without_probabilities_has_only_label_plots(dataset, references, write_prediction_file, tmp_path):
    path = tmp_path / "new" / "report.html"
    main(["evaluate", str(write_prediction_file(references)), str(dataset), "--html", str(path), "--resamples", "0"])
    assert len(extract_plot_texts(path.read_text("utf-8"))) == 3


@pytest.mark.parametrize(("figure_format", "signature"), [("pdf", b"%PDF"), ("png", b"\x89PNG")])
def test_figures_are_files_that_replace_none(
    figure_format, signature, dataset, references, write_prediction_file, tmp_path
):
    directory = tmp_path / "figures"
    flags = ["--figures", str(directory), "--figure-format", figure_format, "--resamples", "0"]
    main(["evaluate", str(write_prediction_file(references)), str(dataset), *flags])
    assert sorted(path.stem for path in directory.iterdir()) == ["confusion_mood", "cooccurrence", "label_f1"]
    assert all(path.read_bytes().startswith(signature) for path in directory.iterdir())
    for stem in ("cooccurrence", "label_f1"):
        (directory / f"{stem}.{figure_format}").unlink()
    with pytest.raises(SystemExit, match=r"confusion_mood.* exists"):
        main(["evaluate", "no-such-model", "no-such-dataset", *flags])  # before anything is loaded
