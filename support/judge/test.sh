#!/bin/sh
# Proves that the judge passes right kernels, and names the cause of each planted fault. Run it with
# `make check-judge`; ARGS=WORD runs only the cases whose names have that word.
work=$(mktemp -d) || exit 2
trap 'rm -rf "$work"' EXIT
only=${1-} count=0

# expect STATUS NAME EDIT PATTERN [OPTIONS]: judges $file after the sed script EDIT, two at a time.
# The output, as one line, must match PATTERN.
expect() {
  case $2 in *"$only"*) ;; *) return ;; esac
  count=$((count + 1))
  [ $((count % 2)) = 0 ] || wait
  mkdir "$work/$count"
  sed -e "$3" $file > "$work/$count/my.cu"
  (
    status=$1 name=$2 pattern=$4
    shift 4
    support/judge/judge.sh "$work/$count/my.cu" --emulator $options "$@" > "$work/$count/log" 2>&1
    if [ $? = "$status" ] && tr '\n' ' ' < "$work/$count/log" | grep -Eq "$pattern"; then
      echo "ok      $name"
      touch "$work/$count/passed"
    else
      printf 'FAILED  %s\n%s\n' "$name" "$(cat "$work/$count/log")"
    fi
  ) &
}

file=simple.cu options='--dim 16'
expect 0 'simple.cu, with a result for an autograder' '' \
  '\{"passed": true.*"bytes_read": 540672, "bytes_written": 17408.*"gpu": null' --json
expect 1 'a missing barrier in the backward' '/a transposed row/d' 'backward.*A race.*_transposed'
expect 1 'dK without the scale' 's/dK, shape.scale/dK, 1/' 'backward +dK is.*dK = scale'
expect 1 'a backward that skips the diagonal' 's/causal ? first_key :/causal ? first_key + tile :/' \
  'FAIL  causal .*backward.*own diagonal'

options='--dim 16 --passes forward'
expect 1 'a missing barrier after a load' '/the tiles are whole/d' \
  'A race.* of [QKV] at my.cu:[0-9]+ .called from my.cu:[0-9]+.*barrier is missing'
expect 1 'a missing barrier before a load' '/everyone is done/d' 'A race.*barrier is missing'
expect 1 'a missing __syncwarp' '/a row of P is/d' 'A race.* of P .*__syncwarp'
expect 1 'a barrier in a branch' 's/  load(Q, q/if (y < 8) __syncthreads(); &/' 'only some threads'
expect 1 'a missing rescale of O' '/element \*= rescale/d' 'rescale is missing'
expect 1 'a missing rescale of l' 's/rescale \* l +/l +/' 'rescale is missing'
expect 1 'an unguarded load in the tail' 's/row < shape.seq ? from/true ? from/' \
  'overrun.* reads element .*last tile is not guarded'
expect 1 'an unguarded store in the tail' 's/row >= shape.seq || //' \
  'overrun.* writes element .* of o .*last tile is not guarded'
expect 1 'an unguarded score in the tail' 's/key >= shape.seq || //' 'O is.*last tile is not guarded'
expect 1 'a tail that is left unloaded' 's/to\[threadIdx.y\]\[c\] =/if (row < shape.seq) &/; s/first_key = 0; first_key < key_end; first_key += tile/first_key = (key_end - 1) \/ tile * tile; first_key >= 0; first_key -= tile/' \
  'partial tile.*a part of V that nobody wrote'
expect 1 'a copy that is not waited for' '1s|.*|#include "support/gpu/gpu.cuh"|; s/max_dim + 1\]/max_dim]/
  s/load(V, v, first_key, shape)/if (x < 4) flash::emulated::copy_async(\&V[y][4 * x], v)/' \
  'wait is missing.* of V .*cp.async'
expect 1 'a grid that is rounded down' 's/(seq + tile - 1)/seq/' 'not written at head 0, row 64'
expect 1 'a maximum that starts at 0' 's/m = -INFINITY, l/m = 0, l/' 'very negative.*start at -inf'
expect 1 'no maximum' 's/fmaxf(m, row_max(s))/0/' 'large scores.*overflowed'
expect 1 'a mask that is off by one' 's/key > row/key > row + 1/' 'causal mask is wrong'
expect 1 'LSE in base 2' 's/logf(l)/log2f(l)/' 'only LSE'
expect 1 'one head for all' 's/size_t(blockIdx.y)/0/; s/tile, heads)/tile, 1)/' 'several heads'
expect 1 'a scale of its own' 's/shape.scale \* dot/rsqrtf(shape.dim) * dot/' 'Use the one that is'
expect 1 'blocks that share an element' 's/lse\[row_index(row, shape)\] = m/lse[y] = row/' 'another block'
expect 1 'a small shared array' 's/float\[tile\]\[max_dim + 1\]/float[tile - 1][17]/' \
  'overrun.*shared array is too small'
expect 1 'too much shared memory' 's/max_dim + 1\]/300]/' 'limit is 48 KB'
expect 1 'too many threads' 's/threads(tile, tile)/threads(64, 64)/' '1024 threads'
expect 1 'a write to an input' 's/  store(o, O/  store((float*)q, O/' 'input is changed'
expect 1 'a read on the host' 's/assert(dim <= max_dim)/if (q[0] > 9) return/' 'Host code uses q'
expect 1 'an endless loop' 's/step \*= 2/step *= 1/' 'did not finish in 1 s.*never ends' --time-limit 1
expect 1 'a block that waits for a later one' \
  's/  load(Q, q/while (std::isnan(((volatile float*)lse)[shape.seq - 1])) {} &/' \
  'did not finish in 1 s.*last seen at my.cu:[0-9]+.*waits for another block' --time-limit 1
expect 1 'an endless loop on the host' 's/assert(dim <= max_dim)/for (volatile int x = 1; x;) {}/' \
  'did not finish in 1 s.*never ends' --time-limit 1
expect 1 'a crash' 's/  P\[y\]\[x\] = p;/*(volatile float*)size_t(8 + x) = p;/' \
  'crashed.*last seen at my.cu:[0-9]+'
expect 1 'exit(0)' 's/assert(dim <= max_dim)/exit(0)/' 'called exit\(0\)'
expect 1 'a traffic budget' '' '558080 bytes of traffic' --forward-budget 558079
expect 1 'a budget for bank conflicts' 's/max_dim + 1\]/max_dim]/' 'most at my.cu.*Pad or swizzle' \
  --conflict-budget 10000
# K and V are 512 sectors each, read by 16 blocks. Q and O are 512 each, and LSE is stored in pairs.
expect 1 'a budget for sectors' '' '17536 sectors of traffic' --sector-budget 0
# Each of the 16 blocks has 16 steps, with two barriers in each.
expect 1 'a budget for barriers' '' '512 barriers, and the budget' --barrier-budget 0
# Under the mask, 136 of the 256 tiles of K and V are read.
expect 1 'a budget for the causal mask' '' 'has 56% as much traffic' --causal-budget 0
expect 1 'no mma' '' 'ran no mma' --needs-mma
expect 2 'a compile error' 's/expf(s - new_m);/expf(s - new_m)/' 'my.cu:[0-9]+:.*does not compile'
expect 2 'a name outside the subset' 's/  P\[y\]\[x\] = p;/__threadfence(); asm("exit;");/' \
  'does not have __threadfence, inline PTX'
expect 2 'a header outside the subset' 's/<cmath>/<mma.h>/; s/^struct Shape/using namespace nvcuda; &/' \
  'does not have (<mma.h>|nvcuda)'
expect 2 'another signature' 's/void forward(/&int batch, /' 'must define'
expect 2 'a bad option' '' 'takes a whole number' --seq 0

file=support/judge/test_kernel.cu options=
expect 0 'the rest of the subset, at one head size' '' 'refuses dim 64.*fp16, dim 128.*dim 32.*refused'
options='--dim 128'
expect 1 'a misaligned vector' 's/float4\*>(q)/float4*>(q + 2)/' 'misaligned.*16 bytes at once'
expect 1 'a shuffle in a branch' 's/dot += __shfl/if (lane < step) &/' 'not all lanes.*only some threads'
expect 1 'dynamic shared memory that is not asked for' '/cudaFuncSetAttribute/d' 'cudaFuncSetAttr'
expect 1 'too little dynamic shared memory' 's/50 << 10/256/' 'asks for too little'
expect 1 'scratch that is freed early' 's/  narrow<<</cudaFree(sums); &/' 'After cudaFree'

wait
passed=$(find "$work" -name passed | wc -l)
echo "$((passed)) passed, $((count - passed)) failed"
[ "$count" -gt 0 ] && [ "$passed" -eq "$count" ]
