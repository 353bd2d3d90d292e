import pytest
from reading_cases import Read


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        files = content if isinstance(content, dict) else {"data": content}
        for name, data in files.items():
            path = tmp_path / "raw" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data.encode() if isinstance(data, str) else data)
        return Read(tmp_path / "raw", tmp_path / "store", **options)

    return read
