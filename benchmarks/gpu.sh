#!/usr/bin/env bash
# Tests and times the GPU path from this source tree, with no network.
#
#   benchmarks/gpu.sh [PART ...]    The parts, most valuable first: tests, kernels, steps, compiled, run, more, ops.
#
# With no part it runs them all. Each writes its log and figures into $RESULTS (.benchmarks/gpu) as it goes, and a
# part that fails does not stop the next. REHEARSE=1 runs the parts on the CPU, with a tiny encoder.
# It needs the project's test dependencies, and nvcc.
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD:$PWD/kernels${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
# Real titles need their tokenizer on disk, so they are used only if they are named.
export PGMWN_BENCHMARK_DATA="${PGMWN_BENCHMARK_DATA:-generated}"
results="${RESULTS:-.benchmarks/gpu}"
rehearse="${REHEARSE:-}"

benchmark() { # the part's name, the cases to choose, then files
    local name=$1 cases=$2
    shift 2
    [ -n "$rehearse" ] && cases="($cases) and not (bert-base or 768)"
    python -m pytest -v --full --figures "$results/$name.json" -k "$cases" "${@/#/benchmarks/}"
}

part_tests() {
    python -m pytest -q -m gpu && python -m benchmarks.launches $([ -n "$rehearse" ] || echo --profile)
}
part_kernels() { benchmark kernels test test_layers.py; }
part_steps() { benchmark steps "exact_step or default_training" test_training_step.py; }
part_compiled() { benchmark compiled against_compiled test_training_step.py; }
part_run() { benchmark run test test_whole_run.py; }
part_more() {
    benchmark more "not (exact_step or default_training or against_compiled)" test_training_step.py test_predict.py
}
part_ops() { benchmark ops test test_{weighted_ldam_loss,prior_order_loss,nearest_category_distance}.py; }

[ $# -gt 0 ] || set -- tests kernels steps compiled run more ops
for part in "$@"; do
    declare -F "part_$part" > /dev/null || { echo "there is no part named $part" >&2; exit 2; }
done
if [ -z "$rehearse" ]; then
    python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch finds no CUDA device')" || exit
fi
compgen -G "kernels/pgmwn_kernels/*cuda*.so" > /dev/null || python setup.py --quiet egg_info build_ext --inplace || exit

mkdir -p "$results"
status=0
for part in "$@"; do
    "part_$part" 2>&1 | tee "$results/$part.log" || status=1
done
exit $status
