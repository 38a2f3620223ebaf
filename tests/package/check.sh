#!/usr/bin/env bash
# Installs gold into a clean environment away from the checkout, and uses it there.
# Usage: check.sh BIN SOURCE, where BIN holds python, uv and maturin, and SOURCE is wheel, sdist or git.
# The wheel is given the oldest supported transformers, and torch, and also runs the trainer's tests
# and the reduced form of `make check-gpu`, first with nothing else installed.
set -euo pipefail
bin=$1 source=$2 root=$(cd "$(dirname "$0")/../.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export CARGO_TARGET_DIR=$root/target/package
constraints=$root/constraints.txt tools=()

cd "$root"
case $source in
  wheel)
    "$bin/maturin" build --quiet --release --locked --out "$scratch/dist"
    package=$(echo "$scratch"/dist/*.whl) constraints=$root/constraints-oldest.txt
    tools=(--requirement "$root/tests/package/oldest.txt") ;;
  sdist) "$bin/maturin" sdist --out "$scratch/dist" && package=$(echo "$scratch"/dist/*.tar.gz) ;;
  git) package=git+file://$root ;;
  *) echo "unknown source: $source" >&2 && exit 2 ;;
esac

cd "$scratch"
"$bin/python" -m venv --without-pip env
install=("$bin/uv" pip install --quiet --python env/bin/python --constraint "$constraints")
cp -R "$root/benches" "$root/examples" "$root/tests" "$root/pyproject.toml" .
if [[ $source == wheel ]]; then
  "${install[@]}" torch "transformers[torch]" pip
  env/bin/python benches/check_gpu.py --reduced --wheels "$package"
fi
"${install[@]}" "$package" ${tools[@]+"${tools[@]}"}
env/bin/python -c "
import gold, importlib.resources
from tests.support import save_model
assert gold.__file__.startswith('$(pwd -P)/env/'), gold.__file__
assert all(importlib.resources.files(gold).joinpath(name).is_file() for name in ('py.typed', '_core.pyi'))
save_model('student', 'bytes'), save_model('teacher', 'pieces')"
env/bin/gold align --student student --teacher teacher --html page.html "20480 zebras" | grep "left out: 0"
env/bin/gold train --model_name_or_path student --teacher_model_name_or_path teacher --output_dir run \
  --dataset_name examples/demo/data --learning_rate 1e-3 --max_steps 4 --max_completion_length 8 | grep "Saved the student"
if [[ $source == wheel ]]; then
  OMP_NUM_THREADS=1 env/bin/python -m pytest --quiet tests/test_private_names.py tests/training/test_trainer.py \
    tests/models/test_backbone.py tests/training/run tests/training/defaults
  env/bin/python benches/check_gpu.py --reduced --only commands lora four_bits tests/models/test_decoding.py
fi
