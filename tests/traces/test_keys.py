"""The keys of `cache_dir` hold all that changes compiled code, and our own C++ ignores Inductor's options."""

import ctypes

import pytest
import torch
from torch._inductor import config as inductor
from torch.nn.attention import SDPBackend, sdpa_kernel

import cgbackend
from cgbackend import Batch, Config, PerToken, Runner
from cgbackend.background import worker
from cgbackend.cache_dir import folder
from cgbackend.cache_dir.root import Root
from cgbackend.kernels.cpu import library, native
from cgbackend.program import saved
from cgbackend.program.compile import forget_code
from tests.faults.twins import Net, rows

ROUNDS = """
extern "C" float nearest(float x) { return (x + 12582912.0f) - 12582912.0f; }
"""
"""As our `exp` rounds. Unsafe math makes it `x`."""


def test_our_c_plus_plus_is_built_with_our_own_flags(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "_SOURCE", ROUNDS)
    with inductor.patch({"cpp.enable_unsafe_math_opt_flag": True}):
        worker.build(*library._request(tmp_path))
    nearest = ctypes.CDLL(str(next(tmp_path.glob("*.so")))).nearest
    nearest.argtypes, nearest.restype = [ctypes.c_float], ctypes.c_float
    assert nearest(2.75) == 3.0


def test_the_key_of_our_c_plus_plus_holds_its_flags(tmp_path, monkeypatch):
    assert native.load() is not None
    monkeypatch.setattr(library._LIBRARY, "roots", {Root(str(tmp_path), is_default=False)})
    library._LIBRARY.prepare(may_order=False)
    monkeypatch.setattr(library, "_FLAGS", (*library._FLAGS, "-O0"))
    library._LIBRARY.prepare(may_order=False)
    assert len(list(tmp_path.glob("native/*"))) == 2


@pytest.mark.parametrize("layout", ["installed", "symlinks", "no symlinks"])
def test_the_key_covers_every_source_file(layout, tmp_path):
    package = tmp_path / "package"
    home = package if layout == "installed" else tmp_path
    for path in (package / "graphs" / "watch", home / "kernels" / "cpu", home / "passes"):
        path.mkdir(parents=True)
    for name in ("kernels", "passes") if layout == "symlinks" else ():
        (package / name).symlink_to(home / name)
    digests = [folder.source_digest(package)]
    in_kernels = [home / "kernels" / "cpu" / name for name in ("new.py", "new.cpp", "new.h")]
    for path in (*in_kernels, home / "passes" / "new.py", package / "graphs" / "watch" / "new.py"):
        path.write_text("changed")
        digests.append(folder.source_digest(package))
    (package / "cached.pyc").write_text("no source")
    assert len(set(digests)) == 6 and folder.source_digest(package) == digests[-1]


@pytest.fixture
def place_of_a_piece(tmp_path, monkeypatch):
    """A function that gives the key of one piece under the present settings."""
    from cgbackend.program import compile as compiling

    pieces, make = [], compiling.Code.__init__
    monkeypatch.setattr(compiling.Code, "__init__", lambda code, *args: pieces.append(args[0]) or make(code, *args))
    config = Config(compiler="eager", cache_dir=tmp_path)
    Runner(Net(), config, {"x": PerToken(torch.float32, 8)}).run(Batch(3, 1), x=rows(3))
    return lambda: saved.portable_key(None, pieces[0], ())


def test_the_key_of_a_piece_holds_what_changes_its_code(place_of_a_piece, monkeypatch):
    places = {"usual": place_of_a_piece()}
    changes = {
        "unsafe math": lambda: inductor.patch({"cpp.enable_unsafe_math_opt_flag": True}),
        "a private setting": lambda: inductor.patch({"_micro_pipeline_tp": True}),
        "functorch": lambda: torch._functorch.config.patch(cse=False),
        "attention": lambda: sdpa_kernel(SDPBackend.MATH),
    }
    for name, change in changes.items():
        with change():
            places[name] = place_of_a_piece()
    assert place_of_a_piece() == places["usual"]
    monkeypatch.setenv("ATEN_CPU_CAPABILITY", "default")
    places["instructions"] = place_of_a_piece()
    assert [name for name, place in places.items() if place in (None, places["usual"])] == ["usual"]


def test_a_piece_that_a_custom_pass_has_changed_is_not_saved(place_of_a_piece):
    with inductor.patch(post_grad_custom_pre_pass=lambda graph: None):
        assert place_of_a_piece() is None


@pytest.mark.inductor
def test_a_saved_piece_is_the_one_that_was_built_with_its_options(tmp_path):
    config = Config(cache_dir=tmp_path, inductor_compile_config={"cpp.enable_unsafe_math_opt_flag": False})
    x = torch.full((3, 8), 2.75)
    with inductor.patch({"cpp.enable_unsafe_math_opt_flag": True}):
        for compiles in (1, 0):
            cgbackend.reset()
            forget_code()
            runner = Runner(lambda x: (x + 12582912.0) - 12582912.0, config, {"x": PerToken(torch.float32, 8)})
            for _ in range(2):
                assert torch.equal(runner.run(Batch(3, 3, True), x=x), x.round())
            assert (cgbackend.stats().compiles, cgbackend.stats().steps["FULL"]) == (compiles, 1)
