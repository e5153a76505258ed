#!/usr/bin/env bash
# Runs every GPU test and every benchmark from this source tree. Nothing is downloaded: the encoders are
# random and the titles generated. The test dependencies, pybind11 and ninja must be installed.
set -euo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD:$PWD/kernels${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1 PGMWN_BENCHMARK_DATA=generated

python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch finds no CUDA device')"
python setup.py --quiet egg_info build_ext --inplace
python -m pytest -m gpu
python -m pytest benchmarks/ --full "$@"
