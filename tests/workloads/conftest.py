import json

import pytest


@pytest.fixture
def model(tmp_path):
    """From a config, or its text, to the flag that names it."""

    def flags(config):
        text = config if isinstance(config, str) else json.dumps(config)
        (tmp_path / "config.json").write_text(text)
        return f"--model {tmp_path}"

    return flags
