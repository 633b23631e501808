#!/bin/sh
# solve.sh EXERCISE [EDIT] prints the exercise with our solution, after the sed script EDIT. A
# solution is what goes in the blanks (.inc), or else a script that makes it from simple.cu (.sed).
solution=exercises/solutions/$(basename "${1%.*}")
if [ -f "$solution.sed" ]; then
  sed -E -f "$solution.sed" simple.cu | sed -e "${2-}"
  exit
fi
[ -f "$solution.inc" ] || exit
sed -e "${2-}" "$solution.inc" | awk -v exercise="$1" '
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
