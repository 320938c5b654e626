#!/usr/bin/env bash
# Installs the last commit into a new environment outside the checkout, from a wheel and then from a git URL.
# Each time it trains for 20 steps, and runs download, predict, summarize, serve, app and export with the starter.
# Run it before a release: it needs the network. SITE_PACKAGES may name another environment's site-packages directory,
# whose packages are then not downloaded again. SKIP_EXPORT=1 omits the export, which takes minutes.
set -euo pipefail
url=git+file://$(cd "$(dirname "$0")/.." && pwd)@$(git -C "$(dirname "$0")" rev-parse HEAD)
work=$(mktemp -d)
server=
trap '[ -z "$server" ] || kill "$server"; rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH MMSEQ2SET_TOKEN

"${PYTHON:-python3}" -m venv venv
if [ -n "${SITE_PACKAGES:-}" ]; then
  echo "$SITE_PACKAGES" > "$(echo venv/lib/*/site-packages)/borrowed.pth"
fi
venv/bin/pip wheel --quiet --no-deps --wheel-dir dist "$url"

printf '%s\n' date,product,text '2025-01-06,Kettle,Thank you so much!' '2025-02-18,Lamp,It broke.' > reviews.csv

start_server() {
  : > log
  venv/bin/mmseq2set "$1" starter --port 0 2> log &
  server=$!
  until address=$(grep -o 'http://127.0.0.1:[0-9]*' log); do
    kill -0 "$server" || { cat log; exit 1; }
    sleep 1
  done
}

stop_server() {
  kill "$server"
  wait "$server"
  server=
}

for source in "file://$(echo "$work"/dist/*.whl)" "$url"; do
  venv/bin/pip install --quiet --no-compile "mmseq2set[export,serve] @ $source"
  venv/bin/python -c "import mmseq2set; print(mmseq2set.__file__)" | grep "$work/venv/lib/"
  venv/bin/mmseq2set train --max_steps 20 --output_dir output/run
  test -s output/run/model.safetensors

  venv/bin/mmseq2set download starter --text-only
  HF_HUB_OFFLINE=1 venv/bin/mmseq2set predict starter reviews.csv --output output/predictions.xlsx
  for suffix in csv xlsx html; do
    venv/bin/mmseq2set summarize output/predictions.xlsx --by product --by date:month --output "output/summary.$suffix"
  done
  grep '"Kettle","2025-01","gratitude",1,' output/summary.csv
  grep -q 'Thank you so much!' output/summary.html

  start_server serve
  curl -fsS "$address/health" "$address/metrics" "$address/docs" > /dev/null
  curl -fsS "$address/predict" -d '{"inputs": [{"text": "Thank you so much!"}]}' > output/response.json
  grep -q '"labels": \[[^]]*"gratitude"' output/response.json
  stop_server

  start_server app
  curl -fsS "$address/" > output/page.html
  assets=$(grep -oP '(src|href)="/?\K[^":]+\.(js|css)' output/page.html)
  for asset in $assets; do
    curl -fsS "$address/$asset" > /dev/null
  done
  stop_server

  if [ -z "${SKIP_EXPORT:-}" ]; then
    venv/bin/mmseq2set export starter --output output/exported
    test -s output/exported/model.onnx -a -s output/exported/tokenizer.json
  fi

  venv/bin/pip uninstall --quiet --yes mmseq2set
  rm -r output
  echo "The install from $source works."
done
