#!/usr/bin/env bash
# Install the committed tree as a user would, each way in a new environment, and bake from another directory.
# With "lowest", the dependencies are held at the lower bounds of pyproject.toml, and the tests run too.
set -euo pipefail
project_directory=$(cd "$(dirname "$0")/.." && pwd)
temp_directory=$(mktemp -d -p "$project_directory/exported")
trap 'rm -rf "$temp_directory"' EXIT
cd "$project_directory"
.venv/bin/python -c "from tests.helpers.tiny_models import build_tiny_model; build_tiny_model('llava', '$temp_directory/model')"
.venv/bin/python -m build --wheel --outdir "$temp_directory" >/dev/null
grep -E '^torch' constraints.txt >"$temp_directory/constraints.txt"
if [ "${1:-}" = lowest ]; then
    sed -nE 's/^    "([a-z0-9-]+)>=([0-9.]+).*/\1==\2/p' pyproject.toml >"$temp_directory/constraints.txt"
fi
cd "$temp_directory"
for package in ./*.whl "git+file://$project_directory"; do
    "$project_directory/.venv/bin/python" -m venv --clear env
    env/bin/pip install --quiet --constraint constraints.txt "$package"
    env/bin/cast-export --version
    env/bin/cast-export bake model --samples 8 --no-check --onnx --out steered --overwrite
done
if [ "${1:-}" = lowest ]; then
    env/bin/pip install --quiet --constraint constraints.txt "$(echo ./*.whl)[dev]"
    cd "$project_directory"
    "$temp_directory/env/bin/pytest" --quiet
fi
