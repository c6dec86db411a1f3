import json

import pytest

from workers.data.settings import Columns, Source
from workers.data.sources import SourceReader


@pytest.fixture
def load(tmp_path):
    """The problems of some rows or of a path, and their reader. Keywords are the source's settings."""

    def load(rows, **source):
        path = rows
        if isinstance(rows, list):
            path = tmp_path / "rows.jsonl"
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        reader = SourceReader(Source(path=str(path), **source), "train", Columns(), 0, False)
        return [problem for _, problem in reader], reader

    return load
