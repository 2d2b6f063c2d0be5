#!/usr/bin/env bash
# Measure every figure of the README, in about two hours. Run nothing else meanwhile.
#     benchmarks/readme_figures.sh DATA GGUFS LLAMA_CPP OUT
# DATA holds the sets that docs/performance.md names. GGUFS has SmolLM2-135M-Instruct in llama.cpp's
# types, and LLAMA_CPP that program's binaries. Each step leaves OUT/NAME.txt, and is not run again.
set -euo pipefail
data="$1" ggufs="$2" llama_cpp="$3" out="$4"
here="$(dirname "$0")"
mkdir -p "$out"

step() {
    local result="$out/$1.txt" status=0
    [ -e "$result" ] && return
    echo "$(date +%T) $1"
    "${@:2}" >"$result.part" 2>"$out/$1.log" || status=$?
    # A file that is over its budget is a figure too: optimize then reports, and ends with 1.
    if [[ $status != 0 && ! ($status == 1 && $3 == optimize && -s $result.part) ]]; then
        echo "$1 failed; see $out/$1.log" >&2
        exit $status
    fi
    mv "$result.part" "$result"
}

# NAME MODEL EVAL, and then the options of optimize
encoder() {
    step "$1" blockwright optimize "$2" --eval "$3" -o "$out/$1.bwx" "${@:4}"
    step "$1-peers" python "$here/optimized_against_peers.py" "$2" "$out/$1.bwx" --eval "$3" \
        --datasets "$data" --peer-files "$out/peers"
}

text="$data/calibration/mixed.txt" search="$data/scifact" wiki="$data/wikitext-2/test.txt"
{ cat "$data/ner/train.conll"; echo; cat "$data/ner/dev.conll"; } >"$out/tagged.conll"
encoder classifier distilbert/distilbert-base-uncased-finetuned-sst-2-english "$data/sst2/dev.tsv" \
    --data "$data/sst2/train.tsv" --time 20m
encoder embedder sentence-transformers/all-MiniLM-L6-v2 "$search" --data "$search" --time 20m
encoder reranker cross-encoder/ms-marco-MiniLM-L6-v2 "$search" --data "$search" --candidates 10 --time 5m
encoder tagger dslim/bert-base-NER "$data/ner/test.conll" --data "$out/tagged.conll" --data "$text" --time 20m

chat=HuggingFaceTB/SmolLM2-135M-Instruct
step chat blockwright optimize $chat --data "$text" --eval "$wiki" --max-drop 5% -o "$out/chat.bwx"
peers=()
for file in "$ggufs"/*.gguf; do peers+=(--gguf "$file"); done
step chat-peers blockwright bench llm "$out/chat.bwx" "${peers[@]}" --llama-cpp "$llama_cpp" --data "$wiki"

step texts blockwright bench model --case texts --datasets "$data" --activations int8 --peer-files "$out/peers"
step linear blockwright bench linear
step attention blockwright bench attention
step convolution python "$here/sparse_convolution.py"
step lstm blockwright bench lstm --full
step sweep blockwright bench suite linear -o "$out/sweep.json"
step plot blockwright report "$out/sweep.json" -o "$out/sweep.html" --plots "$out/plots"
step exported blockwright bench model --case distilbert
