import pytest
from tiny_data import write_features


@pytest.fixture(scope="session")
def feature_data(tmp_path_factory):
    """A prepared directory with 61 train, 23 validation and 11 test rows. Tests must not change it."""
    return write_features(tmp_path_factory.mktemp("data") / "signs")
