#!/usr/bin/env bash
# Proves that the graders tell right from wrong: every blank fails, every solution passes, and each
# line of solutions/mistakes.txt gets the verdict that it expects. `make check-exercises` runs it.
. support/judge/expect.sh
exercise=$1

# The rest of the one line of JSON, for each exit status.
string='"([^"\\[:cntrl:]]|\\["\\])*"'
no_verdict='"trial": "", "fault": "", "cause": ""'
verdicts=("true, \"error\": \"\", \"trials_passed\": [1-9][0-9]*, $no_verdict"
  "false, \"error\": \"\", \"trials_passed\": [0-9]+, \"trial\": $string, \"fault\": \"[A-Za-z0-9].*\", \"cause\": $string"
  "false, \"error\": \"[^\"]+\", \"trials_passed\": 0, $no_verdict")

# grade NUMBER blank|solution EDIT
grade() {
  local file=$(echo exercises/"$1"_*.c*)
  if [ "$2" != blank ]; then
    exercises/grader/solve.sh "$file" "$3" > "$case/${file##*/}"
    file=$case/${file##*/}
  fi
  [ -z "$3" ] || JUDGE_ANSWER_COMPILE+=' -w'  # a mistake may well draw a warning
  "$exercise" "$file" --json --emulator > "$case/json"
  local status=$?
  [ "$(wc -l < "$case/json")" -eq 1 ] && grep -Eqx "\{\"exercise\": ${1#0}, \"passed\": \
${verdicts[status]}, \"judge\": (null|\{.*\})\}" "$case/json" && return $status
  cat "$case/json"
  return 3
}

list_cases() {
  for number in $(ls exercises | sed -n 's/^\([0-9][0-9]\)_.*/\1/p'); do
    echo "$number | blank |  | Likely cause"
    [ ! -d exercises/solutions ] || echo "$number | solution |  | Passed"
  done
  [ ! -d exercises/solutions ] || grep '^[0-9]' exercises/solutions/mistakes.txt
}

[ -d exercises/solutions ] || echo "There are no solutions in this copy, so only blanks are checked."
# The slowest come first, so that no core waits at the end.
while IFS=$'\a' read -r number what edit text; do
  case $text in
    Passed) status=0 ;;
    'does not compile') status=2 ;;
    *) status=1 ;;
  esac
  expect $status "$number: $what" "$(sed 's/[][().*+?^$|]/\\&/g' <<< "$text")" grade "$number" "$what" "$edit"
done < <(list_cases | sort -s -r -k 1,1 | sed $'s/ | /\a/g')
summarise
