import pytest

from mfshrink.cli.main import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in an empty folder; returns its output, or its error if one is due.

    Its `notes` are what the last run wrote to stderr.
    """
    monkeypatch.chdir(tmp_path)

    def run(line, code=0):
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        assert main(line.split()) == code, capsys.readouterr().err
        out, run.notes = capsys.readouterr()
        if code:
            assert not out
            assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
        return run.notes if code else out

    return run
