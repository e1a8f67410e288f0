"""Arrays in .npy and .npz files."""

import re
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from ...errors import Error, InputError
from ...runtime.artifact.files import check_writable, replacing


def read_arrays(arguments: Iterable[str]) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
    """Reads the files in command-line arguments. Returns the positional and the named arrays."""
    by_position, by_name = [], {}
    for argument in arguments:
        is_named = "=" in argument and not Path(argument).is_file()
        label, file = argument.split("=", 1) if is_named else ("", argument)
        arrays = _read(file)
        if label and len(arrays) != 1:
            raise InputError(f"{file} holds {len(arrays)} arrays. Give it without `{label}=`.")
        for name, array in arrays.items():
            # numpy.savez numbers the arrays that it gets by position.
            if re.fullmatch(r"(arr_\d+)?", name := label or name):
                by_position.append(array)
            elif by_name.setdefault(name, array) is not array:
                raise InputError(f"{name} is given twice. Give each input once.")
    return by_position, by_name


def _read(file: str) -> dict[str, np.ndarray]:
    try:
        with open(file, "rb") as stream:
            loaded = np.load(stream, allow_pickle=False)
            arrays = {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        return {name: x.astype(x.dtype.newbyteorder("="), copy=False) for name, x in arrays.items()}
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror or error}.") from error
    except Exception as error:  # NumPy has many ways to fail on a damaged file
        raise InputError(
            f"{file} is damaged, or is no .npy or .npz file of numbers. "
            "Write it with numpy.save or numpy.savez."
        ) from error


def check_output(path: Path, names: list[str]) -> None:
    if check_writable(path).suffix not in (".npy", ".npz"):
        raise Error(f"Cannot tell the format of {path}. Give a name that ends in .npy or .npz.")
    if path.suffix == ".npy" and len(names) != 1:
        raise Error(
            f"A .npy file holds one array, and there are {len(names)} outputs "
            f"({', '.join(names)}). Give a name that ends in .npz."
        )


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    with replacing(path) as file:
        if path.suffix == ".npy":
            return np.save(file, next(iter(arrays.values())), allow_pickle=False)
        # numpy.savez would take an output called `file` for its own parameter.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                add_array(archive, f"{name}.npy", array)


def add_array(archive: zipfile.ZipFile, member: str, array: np.ndarray) -> None:
    with archive.open(member, "w", force_zip64=True) as file:
        np.lib.format.write_array(file, array, allow_pickle=False)
