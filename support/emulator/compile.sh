#!/bin/sh
# compile.sh REWRITER COMPILER SOURCE OBJECT [FLAGS]: builds a CUDA file for the emulator. The
# rewriter comes after the preprocessor, so it sees through macros, headers and comments.
set -e
rewriter=$1 compiler=$2 source=$3 object=$4
shift 4
stem=${object%.o}
trap 'rm -f "$stem.i" "$stem.ii"' EXIT
$compiler "$@" -MMD -MP -MF "$stem.d" -MT "$object" -E -x c++ "$source" -o "$stem.i"
"$rewriter" < "$stem.i" > "$stem.ii"
$compiler "$@" -Wno-unknown-pragmas -Wno-psabi -c "$stem.ii" -o "$object"
