#!/bin/sh
# judge.sh FILE [OPTIONS]: builds a CUDA file for the emulator, and for the GPU if there is one, and
# judges it on each. judge.mk sets the JUDGE_ variables. It runs from the repository's root, and
# exits with 0 if the file passed, 1 if it failed, and 2 if it could not be judged.
source=$1
shift
work=$(mktemp -d) || exit 2
trap 'rm -rf "$work"' EXIT
trap 'exit 130' INT TERM

emulator=yes gpu=${JUDGE_GPU:+yes} json= dtypes=7 options= problem=
while [ $# -gt 0 ]; do
  case "$1 ${2-}" in
    '--emulator '*) gpu= ;;
    '--gpu '*) emulator= ;;
    '--json '*) json=yes ;;
    '--dtype bf16') dtypes=1 && shift ;;
    '--dtype fp16') dtypes=2 && shift ;;
    '--dtype fp32') dtypes=4 && shift ;;
    '--dtype '*) problem='--dtype takes bf16, fp16 or fp32' ;;
    *) options="$options $1" ;;
  esac
  shift
done
exec 3>&1
[ -z "$json" ] || exec 1>&2

# finish STATUS [WHY IT COULD NOT BE JUDGED]
finish() {
  [ "$1" = 0 ] && passed=true || passed=false
  [ -z "${2-}" ] || printf 'judge: %s\n' "$2" >&2
  [ "$1" != 0 ] || echo Passed.
  result() { cat "$work/$1.json" 2>/dev/null || echo null; }
  [ -z "$json" ] || printf '{"passed": %s, "error": "%s", "emulator": %s, "gpu": %s}\n' $passed \
    "$(printf %s "${2-}" | tr '"\\\n' "'/ ")" "$(result emulator)" "$(result gpu)" >&3
  exit "$1"
}
[ -n "$source" ] || finish 2 'say which file, as in: make judge KERNEL=simple.cu'
[ -f "$source" ] || finish 2 "there is no file $source"
[ -n "$emulator$gpu" ] || problem='--gpu needs a GPU and nvcc, and cannot go with --emulator'
[ -z "$problem" ] || finish 2 "$problem"

# The user's file, through a filter, with the judge's entry point after it. It may have a main.
wrapped() {
  printf '#define main users_main\n#line 1 "%s"\n' "$source"
  "$@" < "$source"
  printf '\n#line 1 "judge.h"\nJUDGE_ENTRY(%s)\n' $dtypes
}
rewrite() { sed -E -f support/judge/shared.sed | sed -E -f support/emulator/launches.sed; }

# textbook.h stands in for CUDA's headers. The compiler must leave each access as it is written, or
# a float4 would reach the hooks as four floats. A fiber's stack has 64 KB.
build_emulator() {
  for header in cuda cuda_runtime cuda_runtime_api cuda_fp16 cuda_bf16 device_launch_parameters \
    math_constants; do : > "$work/$header.h"; done
  wrapped rewrite > "$work/emulator.cpp"
  LC_ALL=C $JUDGE_CXX -std=c++20 -O1 -g1 -fno-tree-sra -fno-tree-fre -fno-tree-dominator-opts \
    -finline-functions -fno-strict-aliasing -fno-threadsafe-statics -Wno-narrowing \
    -Werror=frame-larger-than=49152 -fsanitize=thread --param tsan-instrument-func-entry-exit=0 \
    -I"$work" -I"$(dirname "$source")" -I. -Iexercises -include support/emulator/textbook.h \
    -c "$work/emulator.cpp" -o "$work/emulator.o" &&
    $JUDGE_CXX -no-pie $JUDGE_CORE $JUDGE_EMULATOR "$work/emulator.o" $JUDGE_LIBRARIES \
      -o "$work/emulator"
}

build_gpu() {
  wrapped cat > "$work/gpu.cu"
  $JUDGE_NVCC -std=c++20 -O3 --expt-relaxed-constexpr $JUDGE_TARGETS -I"$(dirname "$source")" -I. \
    -Iexercises -include support/judge/judge.h -c "$work/gpu.cu" -o "$work/gpu.o" &&
    $JUDGE_CXX $JUDGE_CORE "$work/gpu.o" $JUDGE_GPU $JUDGE_LIBRARIES -o "$work/gpu"
}

# The CUDA names and headers that the emulator's compiler did not know.
outside_subset() {
  {
    sed -En -e "s/.*fatal error: ([^:]*): No such file.*/<\1>/p" \
      -e "/error: .*(declared|name a type|namespace-name|declaration|no arguments)/s/^[^']*'([^']*)'.*/\1/p" \
      "$work/emulator.log" | grep -E '^(<(cu|mma|coop|thrust|nv)|__|cu(da)?[A-Z]|CUDA|atomic|make_|tex|wmma|nvcuda)'
    grep -Eq '^[^/]*\b(asm|__asm__)( +(volatile|__volatile__))? *\(' "$source" && echo 'inline PTX'
  } | sort -u | paste -sd, - | sed 's/,/, /g'
}

run() { "$work/$1" support/check/trials.txt "$work/$1.json" $options || finish $?; }

[ -z "$gpu" ] || build_gpu > "$work/gpu.log" 2>&1 &
[ -z "$emulator" ] || build_emulator > "$work/emulator.log" 2>&1
wait

if [ -n "$gpu" ] && [ ! -x "$work/gpu" ]; then
  head -n 40 "$work/gpu.log" >&2
  finish 2 "$source does not compile. nvcc's first errors are above."
fi
if [ -n "$emulator" ] && [ ! -x "$work/emulator" ]; then
  names=$(outside_subset)
  lacks="the emulator does not have $names. docs/judge.md lists what it has."
  [ -n "$names" ] || head -n 40 "$work/emulator.log" >&2
  [ -n "$names" ] || lacks="$source does not compile for the emulator. The first errors are above."
  case "$gpu $options" in
    ' '* | *-budget* | *--needs-*) finish 2 "$lacks" ;;
  esac
  echo "judge: $lacks It will run on the GPU alone."
  emulator=
fi

[ -z "$emulator" ] || run emulator
[ -z "$gpu" ] || run gpu
[ -n "$JUDGE_GPU" ] || echo 'There is no GPU here, so nothing was timed.'
finish 0
