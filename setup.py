"""Builds csrc/ with ninja. The kernels take raw pointers, so torch is not needed here.

Every compiled module is optional: without one, its ops run on their plain-torch references.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path(__file__).resolve().parent / "csrc"

# One module per instruction set; pgmwn_fast/ops/extension.py picks the widest that the processor has.
VECTOR_FLAGS = {"_cpu_baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    VECTOR_FLAGS["_cpu_avx2"] = ["-mavx2", "-mfma"]
    VECTOR_FLAGS["_cpu_avx512"] = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma"]


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    return (shutil.which("nvcc", path=os.path.join(home, "bin")) if home else None) or shutil.which("nvcc")


def openmp_flags(compiler: list[str]) -> list[str]:
    """GNU OpenMP on Linux is the runtime that torch loads, so both share one pool. Another would fight it."""
    macros = subprocess.run([*compiler, "-dM", "-E", "-x", "c++", os.devnull], capture_output=True, text=True)
    return ["-fopenmp"] if sys.platform == "linux" and "__clang__" not in macros.stdout else []


def ninja_step(output: str, inputs: list[str], command: list[str], tracks_headers: bool = True) -> str:
    def escaped(path: str) -> str:
        return path.replace("$", "$$").replace(" ", "$ ").replace(":", "$:")

    rule = "compile" if tracks_headers else "link"
    line = shlex.join(command).replace("$", "$$")
    return f"build {output}: {rule} {' '.join(map(escaped, inputs))}\n  tool = {line}\n"


def module_steps(module: str, compiler: list[str]) -> list[str]:
    """The ninja statements that make `module`.so."""
    import pybind11

    host = [*compiler, "-std=c++17", "-fPIC", "-fvisibility=hidden", "-Wall", f"-I{SOURCES}"]
    python = ["-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")]
    if module == "_cuda":
        nvcc = [str(find_nvcc()), "-arch=all-major"]
        folder, pattern = SOURCES / "cuda", "*.cu"
        kernel = [*nvcc, "-std=c++17", "-O3", "-Xcompiler=-fPIC,-fvisibility=hidden", f"-I{SOURCES}"]
        link = [*nvcc, "-shared", "--no-device-link", "-cudart=static"]
    else:
        threads = openmp_flags(compiler)
        folder, pattern = SOURCES / "cpu", "*.cpp"
        kernel = [*host, "-O3", "-fno-math-errno", "-Wno-psabi", *threads, *VECTOR_FLAGS[module]]
        link = [*compiler, "-shared", *threads]
        link += ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
        python += ["-DPGMWN_HAS_INT8"] if VECTOR_FLAGS[module] else []

    # The bindings come first and have no vector flags, so importing a module is safe on any processor.
    commands = {folder / "module.cpp": [*host, "-O1", *python, f"-DPGMWN_MODULE={module}"]}
    commands |= {source: kernel for source in sorted(folder.glob(pattern)) if source not in commands}
    objects = {source: f"{module}/{source.stem}.o" for source in commands}
    steps = [ninja_step(objects[source], [str(source)], command) for source, command in commands.items()]
    return [*steps, ninja_step(f"{module}.so", list(objects.values()), link, tracks_headers=False)]


class NinjaBuild(build_ext):
    """Builds all modules in one parallel run, and keeps those that compiled."""

    def build_extensions(self) -> None:
        folder = Path(self.build_temp)
        folder.mkdir(parents=True, exist_ok=True)
        modules = {extension.name.rpartition(".")[2]: extension for extension in self.extensions}
        for module in modules:
            (folder / f"{module}.so").unlink(missing_ok=True)
        try:
            self.run_ninja(folder, list(modules))
        except (OSError, ImportError) as error:
            self.warn(f"cannot compile: {error}")

        for module, extension in modules.items():
            if (folder / f"{module}.so").exists():
                destination = Path(self.get_ext_fullpath(extension.name))
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(folder / f"{module}.so", destination)
            else:
                self.warn(f"{extension.name} was not built; the ops still work, on plain torch")
                self.extensions.remove(extension)

    def run_ninja(self, folder: Path, modules: list[str]) -> None:
        import ninja

        compiler = shlex.split(os.environ.get("CXX", "c++"))
        rules = (
            "rule compile\n  command = $tool -MD -MF $out.d -c $in -o $out\n"
            "  depfile = $out.d\n  deps = gcc\n"
            "rule link\n  command = $tool $in -o $out\n"
        )
        steps = [step for module in modules for step in module_steps(module, compiler)]
        (folder / "build.ninja").write_text(rules + "".join(steps))
        program = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
        subprocess.run([program, "-k", "0"], cwd=folder, check=False)


setup(
    packages=[
        *find_namespace_packages(include=["pgmwn_fast", "pgmwn_fast.*"], exclude=["*.__pycache__"]),
        "pgmwn_kernels",
    ],
    package_dir={"pgmwn_fast": "pgmwn_fast", "pgmwn_kernels": "kernels/pgmwn_kernels"},
    package_data={"": ["py.typed"], "pgmwn_fast.report.templates": ["*"]},
    ext_modules=[
        Extension(f"pgmwn_kernels.{module}", sources=[], optional=True)
        for module in [*VECTOR_FLAGS, *(["_cuda"] if find_nvcc() else [])]
    ],
    cmdclass={"build_ext": NinjaBuild},
)
