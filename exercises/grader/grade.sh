#!/bin/sh
# Builds one exercise and runs it, which grades it. exercises.mk sets COMPILE, LINK and OUT.
#   grade.sh FILE                   as it stands
#   grade.sh FILE solution [EDIT]   with the solution in its blanks, after the sed script EDIT
# Exits with 0 if it passed, 1 if it failed, and 2 if it could not be built.
source=$1
name=$(basename "${source%.*}")
program=$OUT/$name.$$
mkdir -p "$OUT"
trap 'rm -f "$program" "$program.cpp"' EXIT

if [ "${2-}" = solution ]; then
  solution=exercises/solutions/$name.inc
  [ -f "$solution" ] || { echo "There is no $solution in this copy."; exit 2; }
  sed -e "${3-}" "$solution" | awk -v exercise="$source" '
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
    }' > "$program.cpp"
  source=$program.cpp
fi

$COMPILE -x c++ "$source" -x none $LINK -o "$program" || exit 2
echo "$1${2:+, with its solution}"
"$program"
