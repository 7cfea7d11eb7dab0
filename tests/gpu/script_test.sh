#!/usr/bin/env bash
# Runs scripts/gpu against the emulated command. Usage: script_test.sh EMULATED_LATENTKV
set -euo pipefail
script=$(dirname "$0")/../../scripts/gpu
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export EMULATED=$1 LATENTKV_REPORT=$scratch/report.md LATENTKV_C_LIBRARY=$scratch/none.so

# The emulator is too slow for the real sizes, so one small timing stands for all workloads.
"$EMULATED" bench --backend cuda --context 20 --seconds 0 --json >"$scratch/timing.json"
export LATENTKV_COMMAND=$scratch/latentkv
cat >"$LATENTKV_COMMAND" <<'END'
#!/usr/bin/env bash
if [[ -n ${FAIL_ON:-} && "$* ${LATENTKV_CUDA_ISA:-}" == *$FAIL_ON* ]]; then
  echo "an injected fault" >&2
  exit 1
fi
if [[ $1 == bench ]]; then exec sed -E "${EDIT_TIMING:-}" "$(dirname "$0")/timing.json"; fi
if [[ $* == *--cases* ]]; then set -- "${@/#400/1}" --seed 1; fi
exec "$EMULATED" "$@"
END
chmod +x "$LATENTKV_COMMAND"

# expect BACKEND EXIT_CODE PATTERN...
expect() {
  local status=0 pattern
  rm -f "$LATENTKV_REPORT"
  "$script" "$1" >"$scratch/out" 2>"$scratch/err" || status=$?
  cmp "$scratch/out" "$LATENTKV_REPORT"
  for pattern in "${@:3}"; do
    if ((status != $2)) || ! grep -Eq -- "$pattern" "$LATENTKV_REPORT"; then
      cat "$scratch/err" "$scratch/out"
      echo "The exit code is $status. Expected $2, and a line that matches: $pattern"
      exit 1
    fi
  done
}

expect hip 0 "^Everything passed" "^default: passed" "^\| Commit" "Not timed" \
  "^\| Sparse decode, 128 heads \| default \| mma-512\+64-16x16 \| [0-9.]+ \|.* [0-9.]+e-0[34] \|$"
FAIL_ON=wgmma expect cuda 1 "Failed\*\*: selftest, wgmma" "an injected fault" "^mma: passed" \
  "emulated-sm_90 +mma-512\+64-16x16" "^\| Expanded prefill \| mma \| mma-" \
  "^\| Expanded prefill \| wgmma \| \*\*failed"
FAIL_ON=--cases EDIT_TIMING='s/("rel_error": )[^,]*/\1null/' expect hip 1 "Failed\*\*: the error of" "NaN"
FAIL_ON=--list expect cuda 1 "Failed\*\*: finding the GPU" "^\| Driver"
