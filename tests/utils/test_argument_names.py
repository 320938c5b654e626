import pytest

from mmseq2set.utils.arguments import keep_flag_names, name_arguments_in_errors


def declare_options(header: bool | None = None, blank_labels: str | None = None, header_rows: int = 0):
    pass


@name_arguments_in_errors(declare_options)
def raise_error(message, output_dir=None, overwrite: bool = False, **options):
    raise ValueError(message)


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Pass --header or --no-header.", "Pass `header=True` or `header=False`."),
        ("Pass --overwrite to replace it.", "Pass `overwrite=True` to replace it."),
        ("Pass --blank-labels none, or --header-rows 3.", "Pass `blank_labels='none'`, or `header_rows=3`."),
        ("Use --output_dir runs/a or another --output_dir.", "Use `output_dir='runs/a'` or another `output_dir`."),
        ("The row's --header-rows N is the table's.", "The row's `header_rows=N` is the table's."),
        ("Run `mmseq2set push --overwrite`.", None),
        ("The cell 'a --header b' is not --unknown.", None),
    ],
)
def test_flags_become_keyword_arguments_outside_the_command_line(message, expected):
    with pytest.raises(ValueError) as error:
        raise_error(message)
    assert str(error.value) == (expected or message)
    with keep_flag_names(), pytest.raises(ValueError) as error:
        raise_error(message)
    assert str(error.value) == message
