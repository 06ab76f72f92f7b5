"""One name means one thing."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import lit_difrl


def test_no_two_modules_define_a_class_or_a_type_of_one_name():
    homes = defaultdict(list)
    for path in Path(lit_difrl.__file__).parent.rglob("*.py"):
        for node in ast.parse(path.read_bytes()).body:
            targets = [getattr(target, "id", "") for target in getattr(node, "targets", ())]
            for name in [node.name] if isinstance(node, ast.ClassDef) else targets:
                if re.match("[A-Z].*[a-z]", name):
                    homes[name].append(path.name)
    assert homes["Trajectory"] == ["types.py"] and homes["Spans"] == ["attention.py"]
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}
