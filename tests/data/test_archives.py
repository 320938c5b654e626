import io
import tarfile
import zipfile

import pytest

from mmseq2set.data.files import collect_files


@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "..\\escaped", "{}/escaped", "C:escaped"])
@pytest.mark.parametrize("form", ["zip", "tar"])
def test_path_traversal_is_rejected(form, name, tmp_path):
    archive = tmp_path / "archive"
    name = name.format(tmp_path)
    if form == "zip":
        with zipfile.ZipFile(archive, "w") as file:
            file.writestr(name, "")
    else:
        with tarfile.open(archive, "w") as file:
            file.addfile(tarfile.TarInfo(name), io.BytesIO())
    with pytest.raises(ValueError, match="leaves its directory"), collect_files(archive, tmp_path / "out"):
        pass
    assert list(tmp_path.iterdir()) == [archive]


def test_links_and_damaged_archives_are_rejected(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    with tarfile.open(tmp_path / "a.tar", "w") as file:
        file.add(tmp_path / "link", "link")
    (tmp_path / "a.zip").write_text("<html>Quota exceeded</html>")
    for name, message in (("a.tar", "link or device"), ("a.zip", "cannot be unpacked")):
        with pytest.raises(ValueError, match=message), collect_files(tmp_path / name):
            pass
