#!/bin/sh
# Proves that the graders tell right from wrong: every blank fails, every solution passes, and each
# of solutions/mistakes.txt fails and is given its true cause. Run it by `make check-exercises`.

# With an argument, makes one check: "exercise | what to grade | sed script | text expected".
if [ $# = 1 ]; then
  field() { printf '%s\n' "$1" | awk -F ' *[|] *' -v n="$2" '{ print $n }'; }
  file=$(ls exercises/"$(field "$1" 1)"_*.c*) what=$(field "$1" 2) expected=$(field "$1" 4)
  [ "$what" = blank ] || mode=solution
  [ "$what" = solution ] && right_status=0 || right_status=1
  output=$(exercises/grader/grade.sh "$file" "${mode-}" "$(field "$1" 3)" 2>&1)
  if [ $? = $right_status ] && printf '%s\n' "$output" | grep -qF -e "$expected"; then
    echo "ok    $file: $what"
  else
    printf 'WRONG %s: %s: expected "%s" in\n%s\n' "$file" "$what" "$expected" "$output"
  fi
  exit 0
fi

list_checks() {
  for number in $(ls exercises | sed -n 's/^\([0-9][0-9]\)_.*/\1/p'); do
    echo "$number | blank | | Likely cause"
    [ -d exercises/solutions ] && echo "$number | solution | | Passed"
  done
  [ -d exercises/solutions ] && grep '^[0-9]' exercises/solutions/mistakes.txt
}

[ -d exercises/solutions ] || echo "There are no solutions in this copy, so only blanks are checked."
checks=$(list_checks | wc -l)
list_checks | tr '\n' '\0' | xargs -0 -n 1 -P "$(getconf _NPROCESSORS_ONLN)" "$0" |
  awk -v checks="$checks" '
    { print }
    /^ok / { passed++ }
    END { print passed + 0 " passed, " checks - passed " failed"; exit passed != checks }'
