"""Records what a release offers and writes, so that later versions can be tested against it.

    cd CHECKOUT_OF_THE_RELEASE && PYTHONPATH=. python PATH_TO/record.py NAME

It makes a folder NAME beside this file, with the public signatures and an archive for each case.
"""

import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from importlib import import_module
from pathlib import Path

CASES = {
    "plain": {},
    "lora": {"model.policy.lora": {"rank": 2}},
    "zero3": {
        "trainer.devices": 2,
        "trainer.strategy": {
            "class_path": "lit_difrl.training.strategy.ZeRO",
            "init_args": {"stage": 3},
        },
    },
}
HUB = {"HF_HUB_CACHE": "hub", "HF_HUB_OFFLINE": "1"}
GENERATE = ["generate", "finished/final", "Hi", "--json", "--max_new_tokens", "16"]


def parameters(function):
    """Each one's name, its kind, and whether it is required."""
    return [
        [p.name, p.kind.name, p.default is p.empty and "VAR" not in p.kind.name]
        for p in inspect.signature(function).parameters.values()
    ]


def signatures(manual):
    """Of the names in the manual's table."""
    return {
        f"{module}:{name}": parameters(value)
        for module, names in re.findall(r"^\| `(lit_difrl[\w.]*)` \|(.*)", manual, re.M)
        for name in re.findall(r"`([A-Z]\w+|load|save_policy)`", names)
        if callable(value := getattr(import_module(module), name)) and name != "UserError"
    }


def command(*arguments):
    line = [sys.executable, "-m", "lit_difrl", *arguments]
    return subprocess.run(line, check=True, stdout=subprocess.PIPE, text=True).stdout


def anonymous(member):
    member.uid = member.gid = member.mtime = 0
    member.uname = member.gname = ""
    return member


def write_case(settings, archive):
    """`run` is stopped halfway, and `finished` is where the release itself took it from there."""
    from tests.runs import Run

    # A checkpoint names a local model by its absolute path, so this one poses as a cached one.
    Run(".", settings | {"model.policy.name": "tiny/model"})
    cached, commit = Path(HUB["HF_HUB_CACHE"], "models--tiny--model"), "0" * 40
    os.renames("model", cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    command("fit", "--config", "tiny.yaml", "--stopping.at_step", "2")
    shutil.copytree("run", "stopped")
    command("fit", "--config", "tiny.yaml", "--ckpt_path", "last")
    shutil.rmtree("run/checkpoints")
    os.rename("run", "finished")
    os.rename("stopped", "run")
    for config in Path().glob("*/config*.yaml"):
        config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))
    Path("generated.json").write_text(command(*GENERATE))
    with tarfile.open(archive, "w:xz") as tar:
        tar.add(".", filter=anonymous)


def main(name):
    release, folder = Path.cwd(), Path(__file__).resolve().parent / name
    folder.mkdir(exist_ok=True)
    found = signatures(Path("docs/python.md").read_text())
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in found.items()]
    (folder / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    os.environ.update(HUB, PYTHONPATH=str(release))
    for case, settings in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            os.chdir(scratch)
            write_case(settings, folder / f"{case}.tar.xz")
            os.chdir(release)


if __name__ == "__main__":
    main(sys.argv[1])
