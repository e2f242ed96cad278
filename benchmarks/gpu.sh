#!/bin/bash
# Every GPU figure of the manual, saved in the folder given. Nothing else may use the GPU meanwhile,
# not even a suspended process: one with a kernel in flight keeps taking time slices.
set -uo pipefail
out=${1:?usage: benchmarks/gpu.sh FOLDER}
here=$(dirname "$0")
mkdir -p "$out"

# Layers of common models, and a few sizes that no model has.
sweep=576x576,1536x576,576x1536,896x4864,4864x896,1024x4096,2048x2048,8192x2048,2048x8192
sweep+=,2560x6912,3072x768,768x3072,3584x3584,18944x3584,3584x18944,6144x4096,11008x4096
sweep+=,4096x11008,5120x5120,13824x5120,5120x13824,8192x8192,1024x8192,8192x28672,28672x4096
sweep+=,1344x1216,7232x2880,28672x576,576x28672,9984x6208

failed=0
bench() {
  python -m fewbits bench "${@:2}" --json >"$out/$1.json" &&
    python -m fewbits bench --replay "$out/$1.json" || failed=1
}
rows=1,4,8,16,32,64,128,256,512,2048
bench linear linear --rows $rows --chart "$out/linear.svg"
bench nested linear --rows $rows --nested --no-peers --no-dense
bench matmul linear --rows $rows --product matmul
for suite in codec blockwise int8 optimizer grouped search overhead; do bench "$suite" "$suite"; done
bench sweep linear --shapes "$sweep" --rows 1,7,23,77,201,999 --no-dense
for type in fp8 int8; do
  for format in nf4 int4 mxfp4 q4_k fp8 q6_k iq2_xs trellis; do
    bench "$format-$type" linear --shapes 14336x4096 --rows 128,2048 --format $format --activations $type
  done
done
rounded=(--contenders fewbits --activations fp8 --cases)
python "$here/generation.py" "${rounded[@]}" "2048 of context" | tee "$out/prompt-fp8.txt" || failed=1
python "$here/finetuning.py" "${rounded[@]}" "2 x 2048" | tee "$out/finetuning-fp8.txt" || failed=1
python "$here/diffusion.py" --device cuda --blocks 19 --image-tokens 4096 --text-tokens 512 \
  --activations fp8 int8 | tee "$out/diffusion.txt" || failed=1
python "$here/layer_overhead.py" | tee "$out/layer_overhead.txt" || failed=1
python "$here/generation.py" | tee "$out/generation.txt" || failed=1
python "$here/gguf_generation.py" | tee "$out/gguf_generation.txt" || failed=1
python "$here/finetuning.py" | tee "$out/finetuning.txt" || failed=1
python "$here/grpo.py" | tee "$out/grpo.txt" || failed=1
python "$here/offloading.py" | tee "$out/offloading.txt" || failed=1
python "$here/calibration.py" | tee "$out/calibration.txt" || failed=1
exit "$failed"
