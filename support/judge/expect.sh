# What the tests of the judge and of the graders share. ONLY=PATTERN runs only the cases that match.
work=$(mktemp -d) || exit 2
trap 'rm -rf "$work"' EXIT
count=0

# expect STATUS NAME PATTERN COMMAND... runs the command in the background, with a folder $case to
# itself. It must exit with STATUS, and its output, as one line, must match PATTERN.
expect() {
  local status=$1 name=$2 pattern=$3 case=$work/$((count + 1))
  [[ $name =~ ${ONLY:-.} ]] || return 0
  ((count++ < $(getconf _NPROCESSORS_ONLN))) || wait -n
  mkdir "$case"
  {
    "${@:4}" > "$case/log" 2>&1
    if [ $? = "$status" ] && tr '\n' ' ' < "$case/log" | grep -aEq -e "$pattern"; then
      echo "ok      $name" && touch "$case/passed"
    else
      printf 'FAILED  %s: expected %s in\n%s\n' "$name" "$pattern" "$(tail -n 30 "$case/log")"
    fi
  } &
}

summarise() {
  wait
  local passed=$(($(find "$work" -name passed | wc -l)))
  echo "$passed passed, $((count - passed)) failed"
  ((count > 0 && passed == count))
}
