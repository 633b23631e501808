#!/bin/sh
# build.sh SOURCE PROGRAM COMPILE LINK builds a worker, and PROGRAM.o on the way, with two commands
# that may use $source and $object. If that fails, it prints why.
export LC_ALL=C
source=$1 program=$2 object=$2.o log=$2.log
eval "$3 && $4 -o \"\$program\"" > "$log" 2>&1 && exit
if grep -Eq 'not supported on \.target|requires \.target' "$log"; then
  printf 'this GPU lacks some of its instructions.'
  exit 1
fi

# The headers and names of CUDA's that g++ did not know, each as " name (my.cu:12)".
line='^([^:]*\/)?([^:]*:[0-9]+):'
unknown='error: .*(declared|name a type|namespace-name|declaration|no arguments|not a member)'
missing=$(sed -En -e "s/$line.*fatal error: ([^:]*): No such file.*/ <\3> (\2)/p" \
  -e "/$unknown/s/$line[^']*'([^' ]*)'.*/ \3 (\2)/p" "$log" |
  grep -E '^ (<(cu|coop|thrust|nv|torch|ATen)|__|cu(da|blas|rand)?[A-Z]|CU|atomic|make_|tex)' |
  sort -us -k1,1 | head -n 8 | paste -sd, -)
case $missing in
  *'<torch/'* | *'<ATen/'*)
    printf %s "it includes PyTorch's$missing. Remove that and the functions that take tensors," \
      " or put them inside #ifdef TORCH_EXTENSION_NAME." ;;
  ?*) printf %s "the emulator does not have$missing." ;;
  *) head -n 40 "$log" >&2 && printf 'it does not compile. The first errors are above.' ;;
esac
exit 1
