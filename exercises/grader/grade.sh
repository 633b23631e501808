#!/bin/sh
# Builds one exercise and grades it. exercises.mk sets COMPILE, LINK and the judge's variables.
#   grade.sh FILE                   as it stands
#   grade.sh FILE solution [EDIT]   with the solution in its blanks, after the sed script EDIT
# With JSON=1 it prints one JSON object, and all other output goes to stderr. It exits with 0 if the
# exercise passed, 1 if it failed, and 2 if it could not be graded.
source=$1
name=$(basename "${source%.*}")
number=$(echo "$name" | sed -En 's/^0?([0-9]+)_.*/\1/p')
cpu_seconds=5 sanitizer_status=99
work=$(mktemp -d) || exit 2
trap 'rm -rf "$work"' EXIT
trap 'exit 130' INT TERM
exec 3>&1
[ "${JSON:-0}" = 0 ] || exec 1>&2

quoted() { printf '"%s"' "$(printf %s "$1" | tr '\001-\037' ' ' | sed 's/["\\]/\\&/g')"; }

# finish STATUS [WHY IT COULD NOT BE GRADED]
trials_passed=0 trial= fault= cause= verdict= judged=
finish() {
  [ -z "${2-}" ] || echo "$2"
  [ "$1" != 1 ] || echo 'There is a hint at the end of the exercise.'
  [ "$1" = 0 ] && passed=true || passed=false
  [ -n "$verdict" ] || verdict=$(printf '"trials_passed": %s, "trial": %s, "fault": %s, "cause": %s' \
    "$trials_passed" "$(quoted "$trial")" "$(quoted "$fault")" "$(quoted "$cause")")
  [ "${JSON:-0}" = 0 ] || printf '{"exercise": %s, "passed": %s, "error": %s, %s, "judge": %s}\n' \
    "${number:-null}" $passed "$(quoted "${2-}")" "$verdict" "${judged:-null}" >&3
  exit "$1"
}

fill_blanks() {
  awk -v exercise="$source" '
    BEGIN { blank = 0 }
    /NEXT BLANK/ { blank++; next }
    { answer[blank] = answer[blank] $0 "\n" }
    END {
      blank = 0
      while ((getline line < exercise) > 0) {
        if (line ~ /\/\/ END$/) inside = 0
        if (!inside) print line
        if (line ~ /\/\/ YOUR CODE/) { printf "%s", answer[blank++]; inside = 1 }
      }
    }'
}

# Exercises 1 to 11 have a main, which calls their grader. That keeps its state in a file, so we can
# report even when the answer crashes, hangs or calls exit.
run_grader() {
  $COMPILE -x c++ -c "$source" -o "$work/answer.o" && $LINKER "$work/answer.o" $LINK -o "$work/answer" ||
    finish 2 'It does not compile.'
  static_bytes=$(nm -S -t d "$work/answer.o" | awk '$3 ~ /^[bBdDuV]$/ { n += $2 } END { print n + 0 }')
  printf 'running\n0\nbefore the first trial\n\n\n' > "$work/state"
  (
    ulimit -c 0
    ulimit -S -t $cpu_seconds
    export GRADER_STATE="$work/state" GRADER_STATIC_BYTES="$static_bytes" OMP_NUM_THREADS=1
    export ASAN_OPTIONS="exitcode=$sanitizer_status" UBSAN_OPTIONS="exitcode=$sanitizer_status"
    exec "$work/answer" < /dev/null 3>&-
  )
  status=$?
  for field in state trials_passed trial fault cause; do read -r "$field"; done < "$work/state"
  [ "$state $status" != 'passed 0' ] || finish 0
  [ "$state" = failed ] || explain_sudden_end $status
  printf '  FAIL  %s\n\n%s.\nLikely cause: %s\n' "${trial:-after the last trial}" "$fault" "$cause"
  finish 1
}

explain_sudden_end() {
  [ "$1" -gt 128 ] && signal=$(kill -l "$1" 2>/dev/null) || signal=
  [ "$1" != $sanitizer_status ] || signal=sanitizer
  bad_access='a bad pointer or index, or endless recursion.'
  case $signal in
    sanitizer)
      fault='A sanitizer stopped it'
      cause="$bad_access The report from SANITIZE=1, above, names the line." ;;
    '')
      fault="The program ended by itself, with status $1"
      cause='your code calls exit, or main does not call the grader.' ;;
    XCPU | ALRM)
      fault="It did not finish within $cpu_seconds s"
      cause='a loop never ends. Check that its counter moves: doubling 0 gives 0.' ;;
    ABRT)
      fault='It aborted'
      cause='an assert failed, an exception was thrown, or the heap was overrun. See above.' ;;
    FPE)
      fault='It crashed (SIGFPE)'
      cause='an integer is divided by zero.' ;;
    *)
      fault="It crashed (SIG$signal)"
      cause="$bad_access Add SANITIZE=1 to find the line." ;;
  esac
}

# Exercises 12 to 14 are whole CUDA files, which `make judge` grades. The verdict is that of its last
# run: on the GPU if it got that far, and otherwise on the emulator.
run_judge() {
  judged=$(support/judge/judge.sh "$source" --json "$@" ${ARGS-} 2>&4)
  status=$?
  [ $status -le 1 ] || finish 2 'It does not compile, or the judge cannot run it.'
  verdict=$(printf '%s\n' "$judged" |
    sed -En 's/.*("trials_passed": [0-9]+).*(, "trial": .*), "forward": .*/\1\2/p')
  finish $status
} 4>&1

[ -f "$source" ] || {
  ls exercises | grep '^[0-9]'
  finish 2 'Say which exercise, as in: make exercise N=3'
}
echo "$source${2:+, with its solution}"
if [ "${2-}" = solution ]; then
  solution=exercises/solutions/$name.inc
  [ -f "$solution" ] || finish 2 "There is no $solution in this copy."
  sed -e "${3-}" "$solution" | fill_blanks > "$work/${source##*/}"
  source=$work/${source##*/}
fi

case $number in
  12) run_judge --dim 32 --passes forward --forward-budget 350000 --causal-budget 75 \
    --sector-budget 26000 ;;
  13) run_judge --dim 32 --passes both --backward-budget 700000 --causal-budget 80 ;;
  14) run_judge --dim 64 --passes forward --forward-budget 350000 --causal-budget 75 \
    --conflict-budget 0 --barrier-budget 24 --needs-mma --needs-prefetch ;;
  *) run_grader ;;
esac
