"""`run --against` and `inspect --against`, on real repositories."""

import json
import shutil
import signal
import subprocess
import time

import pytest

from tests.helpers import COMMAND, ROOT, TINY, cli, read_rows, user_environment
from tests.revisions.repository import Repository, helper, kernel

pytestmark = [pytest.mark.slow, pytest.mark.integration]
MINE = "--kernel k.py:attention"
EDITED = helper() + "# so that it is timed\n"
EDITABLE = """
import importlib.util, sys

class Finder:
    def find_spec(name, path=None, target=None):
        if name == "mine":
            return importlib.util.spec_from_file_location(name, {init!r})

sys.meta_path.append(Finder)
"""
TRITON = """
import torch, triton, triton.language as tl

@triton.jit
def copy(X, Y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(X + at, at < n, other=0.0)
    tl.store(Y + at, x + 0 * tl.sum(x), at < n)

def attention(q, k, v):
    x = torch.softmax(q.float() @ k.float().mT * q.shape[-1] ** -0.5, -1) @ v.float()
    y = torch.empty_like(x)
    copy[(triton.cdiv(x.numel(), {block}),)](x, y, x.numel(), {block}, num_warps=1)
    return y.to(q.dtype)
"""


@pytest.fixture
def repo(tmp_path):
    repo = Repository(tmp_path / "my repo")
    repo.commit({"k.py": kernel(), "helper.py": helper(), ".gitattributes": "* export-ignore\n"})
    return repo


def against(repo, flags=MINE, ref="HEAD", **options):
    save = repo.folder.parent / f"{time.monotonic_ns()}.jsonl"
    done = cli(f"{flags} {TINY} --against {ref} --save {save}", repo.folder, **options)
    done.rows = read_rows(save)
    return done


def verdicts(done):
    return {row["backend"]: row["accuracy"]["verdict"] for row in done.rows}


def test_an_equal_kernel_is_the_same_and_the_repository_is_untouched(repo):
    repo.write({"staged.txt": "text", "helper.py": EDITED})
    repo.git("add", "staged.txt")
    before, done = repo.state(), against(repo, f"{MINE} --max-slowdown 20")
    assert done.code == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-1].startswith("Against HEAD: 1 same; time ")
    assert "identical" in done.stdout, done.stdout
    assert done.row("attention", repeat=0)["baseline"] == "attention@HEAD"
    assert repo.state() == before


def test_an_uncommitted_slowdown_in_a_helper_is_confirmed_in_new_processes(repo):
    repo.git("update-ref", "refs/remotes/origin/main", "HEAD")
    repo.write({"helper.py": helper(slowdown=2)})
    done = against(repo, f"{MINE} --format markdown", "origin/main")
    assert done.code == 1 and "attention is slower than at origin/main" in done.stderr
    assert (
        done.stdout.startswith("## FAIL: attention is slower than at")
        and "| slower |" in done.stdout
    )
    assert "): helper" in done.stdout
    assert {row["repeat"] for row in done.rows} >= {0, 1}
    assert done.row("attention", repeat=0)["speedup"] < 0.8


def test_what_stays_undecided_is_exit_3(repo):
    repo.write({"helper.py": EDITED})
    done = against(repo, f"{MINE} --max-slowdown 0.01 --minutes 0")
    assert done.code == 3 and "1 undecided" in done.stdout, done.stdout


@pytest.mark.parametrize("way", ["module", "plugin", "path", "editable", "outside", "submodule"])
def test_each_way_of_loading_gets_the_old_code(way, repo, tmp_path):
    """The old package has a module that the new one lacks."""
    root = {"path": "src/", "editable": "lib/deep/", "submodule": "vendor/"}.get(way, "")
    home = Repository(repo.folder / "vendor") if way == "submodule" else repo
    prefix = "" if way == "submodule" else root
    init, gone, new = (f"{prefix}mine/{name}.py" for name in ("__init__", "gone", "new"))
    home.commit({init: kernel(".gone"), gone: helper()})
    plugin = "import mine, tritonbench_attn\ntritonbench_attn.register_backend()(mine.attention)\n"
    repo.commit({"plugin.py": plugin})
    home.write({init: kernel(".new"), gone: None, new: helper(factor=2)})
    (tmp_path / "site").mkdir()
    finder = EDITABLE.format(init=str(repo.folder / root / "mine/__init__.py"))
    (tmp_path / "site/sitecustomize.py").write_text(finder)
    (tmp_path / "wrapper.py").write_text("from mine import attention\n")
    flags = {"plugin": "--plugin plugin.py", "outside": "--kernel ../wrapper.py:attention"}
    path = tmp_path / "site" if way == "editable" else repo.folder / root
    if way == "submodule":
        flags[way] = flags["plugin"]
    env = {"PYTHONPATH": str(path)} if root else {}
    done = against(repo, flags.get(way, "--kernel mine:attention"), env=env)
    assert done.code == 1, done.stderr
    assert verdicts(done) == {"attention@HEAD": "pass", "attention": "fail"}
    assert "less accurate" in done.stdout and "differ" in done.stdout


def test_a_file_that_is_opened_by_a_relative_path_is_old_too_but_a_mask_is_not(repo):
    masked = """
import torch
FACTOR = float(open("factor.txt").read())
def attention(q, k, v, mask_mod=None):
    at = torch.arange(q.shape[2])
    mask = mask_mod(at[0], at[0], at[:, None], at)
    return torch.nn.functional.scaled_dot_product_attention(q * FACTOR, k, v, mask)
"""
    repo.commit({"k.py": masked, "factor.txt": "2"})
    repo.write({"factor.txt": "1", "masks.py": "def near(b, h, i, j): return (i - j).abs() < 5\n"})
    done = against(repo, f"{MINE} --op flex_attention --mask-mod masks.py:near")
    assert done.code == 0 and "1 fixed" in done.stdout, done.stdout + done.stderr


def test_other_backends_run_beside_the_pair(repo):
    done = against(repo, f"{MINE} --only sdpa --max-slowdown 50")
    assert done.code == 0, done.stderr
    assert set(verdicts(done)) == {"sdpa", "attention", "attention@HEAD"}
    assert "sdpa" in done.stdout and "1 same" in done.stdout


def build_extension(repo):
    repo.commit({"fast.c": "int one(void) { return 1; }\n", ".gitignore": "*.so\n"})
    subprocess.run(["cc", "-shared", "-o", "fast.so", "fast.c"], cwd=repo.folder, check=True)
    load = "ctypes.CDLL(os.path.join(os.path.dirname(__file__), 'fast.so'))"
    fallback = f"import ctypes, os\ntry: {load}\nexcept OSError: pass\n"
    repo.commit({"helper.py": fallback + helper()})


def install_a_copy(repo):
    repo.commit({"k.py": kernel("mine"), "mine/__init__.py": helper()})
    shutil.copytree(repo.folder / "mine", repo.folder.parent / "site-packages/mine")


def load_by_whole_path(repo):
    spec = f"importlib.util.spec_from_file_location('helper', {str(repo.folder / 'helper.py')!r})"
    load = "spec.loader.exec_module(sys.modules.setdefault('helper', module_from_spec(spec)))"
    imports = "import sys, importlib.util\nfrom importlib.util import module_from_spec"
    repo.commit({"k.py": f"{imports}\nspec = {spec}\n{load}\n{kernel()}"})


def leave_untracked(repo):
    repo.commit({"k.py": None})
    repo.write({"k.py": kernel()})


def link_out_of_the_repository(repo):
    (repo.folder.parent / "k.py").write_text(
        kernel().replace("from helper", "FACTOR = SLOWDOWN = 1 #")
    )
    (repo.folder / "k.py").unlink()
    (repo.folder / "k.py").symlink_to(repo.folder.parent / "k.py")
    repo.commit({})


def break_the_old_import(repo):
    repo.commit({"helper.py": "def ("})
    repo.write({"helper.py": helper()})


def break_a_late_import(repo):
    late = "def attention(q, k, v):\n    import late\n    return late.attention(q, k, v)\n"
    repo.commit({"k.py": late})
    repo.write({"late.py": kernel()})


@pytest.mark.parametrize(
    "arrange, message",
    [
        (build_extension, "fast.so is a compiled extension"),
        (install_a_copy, "mine is an installed copy"),
        (load_by_whole_path, "helper.py from the working tree"),
        (leave_untracked, "at HEAD: there is no k.py"),
        (link_out_of_the_repository, "imports nothing from the repository"),
        (break_the_old_import, "at HEAD: cannot import"),
        (break_a_late_import, "at HEAD: cannot import"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_it_never_compares_a_thing_with_itself(arrange, message, repo, tmp_path):
    arrange(repo)
    done = against(repo, env={"PYTHONPATH": str(tmp_path / "site-packages")})
    assert done.code == 2 and message in done.stderr, done.stdout + done.stderr


def test_ctrl_c_leaves_nothing_behind(repo, tmp_path):
    scratch, save = tmp_path / "scratch", tmp_path / "rows.jsonl"
    scratch.mkdir()
    repo.write({"helper.py": EDITED})
    before, flags = repo.state(), f"{MINE} {TINY} --against HEAD --repeats 99 --save {save}"
    process = subprocess.Popen(
        [*COMMAND, *flags.split()],
        cwd=repo.folder,
        env=user_environment(TMPDIR=str(scratch)),
        # A shell's background jobs ignore SIGINT, and pass that on.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while process.poll() is None and not (save.exists() and save.stat().st_size):
        time.sleep(0.1)
    assert list(scratch.glob("tritonbench-attn-*"))
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert repo.state() == before and not list(scratch.glob("tritonbench-attn-*"))


def test_our_own_kernels_get_verdicts_but_no_time(tmp_path):
    repo, package = Repository(tmp_path / "repo"), "tritonbench_attn_operators"
    shutil.copytree(ROOT / "operators", repo.folder / package, ignore=lambda *_: ["__pycache__"])
    repo.commit({})
    env, flags = {"PYTHONPATH": str(repo.folder)}, "--only triton_flash"
    same = against(repo, flags, env=env)
    assert same.code == 0, same.stderr
    assert "Against HEAD: unchanged" in same.stdout
    softmax = repo.folder / package / "kernels/softmax.py"
    softmax.write_text(softmax.read_text().replace("exp2(", "exp("))
    wrong = against(repo, flags, env=env)
    assert wrong.code == 1 and "kernels.softmax" in wrong.stdout, wrong.stdout + wrong.stderr
    assert verdicts(wrong) == {"triton_flash@HEAD": "pass", "triton_flash": "fail"}
    elsewhere = against(repo, flags)
    assert elsewhere.code == 2 and "imports nothing from the repository" in elsewhere.stderr


def test_the_compilers_figures_are_compared_and_only_new_spills_fail(repo):
    repo.commit({"k.py": TRITON.format(block=64)})
    repo.write({"k.py": TRITON.format(block=16384)})
    sizes = TINY.removeprefix("--device cpu")
    run = cli(f"{MINE} {sizes} --arch sm_90 --against HEAD", repo.folder, save=True)
    assert run.code == 0 and "speed was not judged" in run.stdout, run.stdout + run.stderr
    assert "instructions" in run.stdout and " 0 -> " in run.stdout

    command = f"inspect {MINE} {sizes} --against HEAD --fail-on-spill --json"
    more = cli(command, repo.folder)
    (found,) = json.loads(more.stdout)
    assert more.code == 1 and "up from 0" in more.stderr
    assert found["spill_bytes"] > found["before"]["spill_bytes"] == 0
    repo.commit({})
    assert cli(command, repo.folder).code == 0
