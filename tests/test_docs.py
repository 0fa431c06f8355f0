import re

from conftest import ROOT


def test_the_how_to_for_your_own_method_runs(tiny, tmp_path, capsys):
    code = re.search(
        r"## Your own method.*?```python\n(.*?)```", (ROOT / "docs" / "running.md").read_text(), re.DOTALL
    )[1]
    exec(code.replace('preset="demo"', f'preset="test", model={tiny!r}, out={str(tmp_path)!r}'), {})
    assert len(code.splitlines()) < 20 and "Colour" in capsys.readouterr().out
