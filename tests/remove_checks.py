"""Removes each refusal in the source in turn, and reports those that no test misses.

    python tests/remove_checks.py [PATTERN]     # PATTERN: only source paths that contain it

A first run of the tests, with this file as a plugin, notes which tests reach which check. Then
each is replaced by `pass` in a copy of the source, and those tests run again.
"""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = ("crypto", "wire", "ciphers", "proofs", "protocols", "roles", "links/channel.py")
TESTS = ("crypto", "wire", "ciphers", "proofs", "protocols", "roles", "privacy", "simulation")
TESTS += ("federation", "links/test_channel.py")
TESTS_PER_CHECK = 8
CHECKING_CALL = re.compile(r"(verify|check_(names|adverts?|cohort|list|terms|epoch)|\.check)$")


def pytest_configure():
    from veilsum.errors import Refused

    construct = Refused.__init__

    def note(error, *arguments):
        construct(error, *arguments)
        test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]
        with open(os.environ["REACHED"], "a") as log:
            for frame, line in traceback.walk_stack(sys._getframe(1)):
                if "veilsum" in frame.f_code.co_filename:
                    print(json.dumps([frame.f_code.co_filename, line, test]), file=log)

    Refused.__init__ = note


def refusals(path):
    """Each guarded `raise` of a refusal, and each call that is made only to check something."""
    from veilsum import errors

    tree = ast.parse(path.read_text())
    for parent in ast.walk(tree):
        is_call = isinstance(parent, ast.Expr) and isinstance(parent.value, ast.Call)
        if is_call and CHECKING_CALL.search(ast.unparse(parent.value.func)):
            yield parent
        if isinstance(parent, ast.If | ast.For):
            for node in (*parent.body, *parent.orelse):
                if isinstance(node, ast.Raise) and node.exc is not None:
                    name = ast.unparse(getattr(node.exc, "func", node.exc))
                    if issubclass(getattr(errors, name, object), errors.Refused):
                        yield node


def tests_pass(*arguments, **environment):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    run = subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True)
    return run.returncode == 0


def find_tests(log):
    folders = [f"tests/{name}" for name in TESTS]
    skipped = ("--deselect", "tests/roles/test_long_runs.py")
    if not log.exists():
        paths = os.pathsep.join(str(ROOT / name) for name in ("src", "tests"))
        plugin = {"PYTHONPATH": paths, "REACHED": str(log)}
        tests_pass("-n", "2", "-p", "remove_checks", *skipped, *folders, **plugin)
    reached = defaultdict(dict)
    for file, line, test in map(json.loads, log.read_text().splitlines()):
        reached[file, line].setdefault(test.partition("[")[0], []).append(test)
    return reached


def main(pattern=""):
    work = Path(tempfile.mkdtemp())
    reached = find_tests(Path(os.environ.get("REACHED", work / "reached")))
    source, copy = ROOT / "src", shutil.copytree(ROOT / "src", work / "src")
    paths = [source / "veilsum" / name for name in (*PACKAGES, "federation/roster.py")]
    paths = [file for path in paths for file in ([path] if path.is_file() else path.rglob("*.py"))]
    total = unnoticed = 0
    for path in sorted(path for path in paths if pattern in str(path)):
        lines, mutant = path.read_text().splitlines(), copy / path.relative_to(source)
        for node in refusals(path):
            tests = [cases[:3] for cases in reached[str(path), node.lineno].values()]
            tests.sort(key=lambda cases: "bad_messages" in cases[0])
            tests = [case for cases in tests for case in cases][:TESTS_PER_CHECK]
            without = [*lines[: node.lineno - 1], " " * node.col_offset + "pass"]
            mutant.write_text("\n".join([*without, *lines[node.end_lineno :]]))
            total += 1
            if not tests or tests_pass("-x", *tests, PYTHONPATH=str(copy)):
                unnoticed += 1
                why = "no test fails" if tests else "no test reaches it"
                print(f"{path.relative_to(ROOT)}:{node.lineno}: {why}", flush=True)
        shutil.copy(path, mutant)
    print(f"{total - unnoticed} of {total} removals made a test fail")
    return unnoticed > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
