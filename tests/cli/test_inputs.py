import contextlib
import random
import zipfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

import irflow
from irflow.cli.arrays import arguments_for
from irflow.cli.literals import parse_literal
from tests.programs import doubling

LITERALS = {
    "2x2xf32=1,2,3,4": np.float32([[1, 2], [3, 4]]),
    "2x2xi32=[1 -2][3 0x10]": np.int32([[1, -2], [3, 16]]),
    "2x2xsi8=[[1, 2], [3, 4]]": np.int8([[1, 2], [3, 4]]),
    "3xf16=1.5": np.float16([1.5] * 3),
    "3xf64=-inf nan 1E-3": np.float64([-np.inf, np.nan, 1e-3]),
    "2xbf16=.5,2.": np.array([0.5, 2], bfloat16),
    "2xui64=0,18446744073709551615": np.uint64([0, 2**64 - 1]),
    "3xi1=1,false,True": np.array([True, False, True]),
    "2xcomplex<f32>=(1,2),(3,4)": np.complex64([1 + 2j, 3 + 4j]),
    "i64=9007199254740993": np.int64(2**53 + 1),
    "2xf32": np.zeros(2, np.float32),
    "0x3xf32=": np.zeros((0, 3), np.float32),
}


def read(*texts):
    return arguments_for((), Namespace(input=texts, demote_f64=False))


@pytest.mark.parametrize("text", LITERALS)
def test_literals(text):
    np.testing.assert_array_equal(parse_literal(text), LITERALS[text], strict=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2x2xf32=1,2,3", "4 elements, but 3"),
        ("2x3xf32=[1 2][3 4][5 6]", "3 elements"),
        ("2xf32=", "2 elements, but 0"),
        ("2xf32=1,,2", "missing"),
        ("i32=1.5", "not a value"),
        ("i32=1_0", "not a value"),
        ("i1=2", "not a value"),
        ("ui8=-1", "range"),
        ("i8=128", "range"),
        ("f16=1e9", "range"),
        ("2xf7=1", "element type"),
        ("cf64=1", "two numbers"),
        ("99999x99999xf32=1", "at most"),
        ("99999x999xf64=@absent", "cannot read"),
    ],
)
def test_bad_literals(text, message):
    with pytest.raises(irflow.Error, match=message):
        parse_literal(text)


def test_mutated_literals_give_only_refusals():
    rng = random.Random(0)
    for _ in range(5000):
        text = list(rng.choice(list(LITERALS)))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text) + 1)
            text[at : at + rng.randint(0, 2)] = rng.choice([*"0919xxfiec=,.-+[]() <>@\0\n٣", "", "9" * 30, "1x" * 70])
        with contextlib.suppress(irflow.Error):
            read("".join(text))


def test_files_give_arguments_in_order(cli):
    many = [np.int32(n) for n in range(12)]
    np.savez("positional.npz", *many)
    save_file({f"arg{n}": np.array(n, np.int32) for n in range(12)}, "numbered.safetensors")
    assert read("positional.npz") == read("@numbered.safetensors") == many
    np.savez("named.npz", x=1, w=2, b=3)
    np.savez("case.npz", out0=9, in1=2, in0=1)
    with open("two.npy", "wb") as file:
        np.save(file, 1)
        np.save(file, 2)
    assert read("named.npz") == read("case.npz", "named.npz:b") == read("two.npy", "3") == [1, 2, 3]
    np.int16([5, 6]).tofile("raw.bin")
    assert read("2xi16=@raw.bin")[0].tolist() == [5, 6]


def test_an_order_that_the_names_do_not_show_is_announced(cli):
    save_file({"y": np.ones((2, 2), np.float32), "x": np.ones((2, 2), np.float32)}, "named.safetensors")
    assert "in the order x, y" in cli("run add.mlir --input named.safetensors").err


def test_bfloat16_survives_every_format(cli):
    Path("twice.mlir").write_text(doubling("2xbf16"))
    save_file({"x": np.array([1, 1.5], bfloat16)}, "x.safetensors")
    cli("run twice.mlir --input x.safetensors --output y.npz")
    cli("run twice.mlir --input y.npz --output z.npy")
    assert "[ 8. 12.]" in cli("run twice.mlir --input z.npy --check").out


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.safetensors"])
def test_damaged_files_give_only_refusals(cli, name):
    np.save("x.npy", np.arange(4))
    np.savez_compressed("x.npz", np.arange(4))
    save_file({"x": np.arange(4)}, "x.safetensors")
    rng, data = random.Random(0), Path(name).read_bytes()
    for _ in range(300):
        at = rng.randrange(len(data))
        Path(name).write_bytes(data[:at] + rng.choice([b"", rng.randbytes(1) + data[at + 1 :]]))
        with contextlib.suppress(irflow.Error):
            read(name)


def test_pickles_are_not_loaded(cli):
    np.save("objects.npy", np.array([{}]))
    with pytest.raises(irflow.Error, match="other than arrays of numbers"):
        read("objects.npy")
    with zipfile.ZipFile("model.pt", "w") as archive:
        archive.writestr("data.pkl", b"")
    with pytest.raises(irflow.Error, match=r"not a \.npz file"):
        read("model.pt")
