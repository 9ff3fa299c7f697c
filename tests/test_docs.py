import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"


def test_the_stores_example_runs():
    (example,) = re.findall(r"```python\n(.*?)```", (DOCS / "store.md").read_text(), re.DOTALL)
    names = {}
    exec(example, names)
    assert names["layers"][3][7].equal(names["layers"][3][5])
