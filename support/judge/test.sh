#!/usr/bin/env bash
# Proves that the judge passes right kernels, and names the cause of each planted fault. Run it with
# `make check-judge`.
. support/judge/expect.sh
judge=$1

# try STATUS NAME EDIT PATTERN [OPTIONS]: judges $file as my.cu, after the sed scripts $part and
# EDIT. With a $header, the file goes there, and my.cu only includes it.
try() { expect "$1" "$2" "$4" judge_edited "$3" "${@:5}"; }
judge_edited() {
  echo "#include \"$header\"" > "$case/my.cu"
  sed "$part" "$file" | LC_ALL=C sed -e "$1" > "$case/${header:-my.cu}"
  [ -z "$1" ] || ! sed "$part" "$file" | cmp -s - "$case/${header:-my.cu}" || return 3
  "$judge" "$case/my.cu" --emulator $options "${@:2}"
}
header= part= options=

# ---- Right files. They are the slowest, so they come first.

for file in backward.cu flash.cu hopper.cu; do
  expect 0 $file 'At dim 128.*Not tried: +dim 32, which it refuses' "$judge" $file --emulator
done
older_gpu="echo \"Instruction 'wgmma.fence' not supported on .target 'sm_86'\"; false"
expect 0 'a GPU that lacks an instruction' 'emulator alone.*Passed' \
  env JUDGE_GPU_COMPILE="$older_gpu" "$judge" hopper.cu --dim 64 --mask none
file=simple.cu
try 0 'simple.cu, with a result for an autograder' '' \
  '\{"passed": true.*"bytes_read": 270336, "bytes_written": 9216.*"gpu": null' --dim 8 --json

file=support/judge/test_kernel.cu
limits='--multiple-of 32 --mask none --default-scale --precision loose'
try 0 'a file as people save it, with its limits declared' \
  '1s/^/\xef\xbb\xbf/; 2s/$/ caf\xe9 <<</; s/kernel<<</kernel<< </; s/32>>>/32>> >/; s/dim != 64 &&//' \
  'refuses dim 64.*fp16, dim 128.*[1-9][0-9]* bank conflicts.*Not tried: .*dim 32, which it refuses +scales.*causal mask.*32 does not divide.*precision.*LSE.*a backward pass' \
  $limits --seq 8k

# ---- Limits, and what the message says of them

options="$limits --dim 64"
try 1 'a limit on lengths' '' 'declare it with --multiple-of N \([^)]*\)\.' --multiple-of 1
try 1 'a limit on masks' '' 'declare it with --mask none\.' --mask both
try 1 'a limit on scales' '' 'declare it with --default-scale\.' --default-scale=false
try 1 'a limit on precision' '' 'declare it with --precision loose\.' --precision strict
try 1 'a kernel that asserts two limits' 's/bool ..causal../bool causal/; s/dim != 64 &&/causal || seq % 256 || &/' \
  'FAIL  equal scores.*declare it with --multiple-of N' --multiple-of 1
try 1 'a fault that no limit excuses' '/O.row..c. \*= rescale/d' 'exp\(old m - new m\)\. $'
try 2 'a budget that needs both masks' '' 'cannot be measured' --causal-budget 75
try 2 'a budget that needs the emulator' '' 'cannot be measured' --gpu --forward-budget 1

try 1 'WMMA: no wait for the copies' '/wait_prior/d' 'my.cu:[0-9]+.*cp.async'
try 1 'WMMA: no barrier after the copies' '/tiles have landed/d' 'of K at my.cu:[0-9]+'
try 1 'WMMA: no barrier after a store' '/S is stored/d' 'A race.* of all_P at my.cu:[0-9]+'
try 1 'WMMA: no barrier before the copies' '/done with the tiles/d' 'A race.*my.cu:[0-9]+'
try 1 'WMMA: an overrun' 's/first_row \* D + c, D/&+8/' 'overrun.* of q at my.cu:[0-9]+'
try 1 'WMMA: a misaligned tile' 's/&K.j..c., D + padding/& - 4/' 'wmma tile are not aligned'
try 1 'WMMA: bank conflicts' 's/padding = 8/padding = 0/' 'bank conflicts, most at my.cu' --conflict-budget 0
try 1 'keys past 256 dropped' 's/key < seq; key/key < min(seq, 256); key/' 'FAIL  many tiles'
try 1 'keys past 1024 dropped' 's/key < seq; key/key < min(seq, 1024); key/' 'FAIL  a long sequence'
options=$limits
try 1 'a limit at the second head size' 's/dim != 64 &&/(dim == 128 \&\& seq % 64) || &/' \
  'At dim 128.*declare it with --multiple-of N'
try 1 'right at dim 64, and wrong at 128' 's/rsqrt(float(D))/0.125F/' \
  'At dim 128.*FAIL.*O is wrong.*must refuse the others.*--dim 64'

# ---- Faults in simple.cu

file=simple.cu options='--dim 8'
try 1 'a missing barrier in the backward' '/a transposed row/d' 'backward.*A race.*_transposed'
try 1 'dK without the scale' 's/dK, shape.scale/dK, 1/' 'backward +dK is.*dK = scale'
try 1 'a backward that skips the diagonal' 's/causal ? first_key :/causal ? first_key + tile :/' \
  'FAIL  causal .*backward.*own diagonal'
try 1 'a backward that ignores the scale if causal' \
  's/Shape shape = {seq, dim, scale/Shape shape = {seq, dim, causal ? rsqrtf(dim) : scale/' \
  'FAIL  causal, with another scale .*backward'
try 2 'a backward whose signature is slightly off' 's/^\(void backward.*\) const float\* lse/\1 float* lse/' \
  'its backward must be'
try 2 'a backward that is required' 's/void backward/void gradients/' 'its backward must be' --passes both

try 2 'a budget that needs the backward' '' 'cannot be measured' --passes forward --backward-budget 1

part='/^\/\/ The backward pass/,$d'
try 1 'a missing barrier after a load' '/the tiles are whole/d' \
  'A race.* of [QKV] at my.cu:[0-9]+ .called from my.cu:[0-9]+.*barrier is missing'
try 1 'a missing barrier before a load' '/everyone is done/d' 'A race.*barrier is missing'
try 1 'a missing __syncwarp' '/a row of P is/d' 'A race.* of P .*__syncwarp'
try 1 'a barrier in a branch' 's/  load(Q, q/if (y < 8) __syncthreads(); &/' 'only some threads'
try 1 'a missing rescale of O' '/element \*= rescale/d' 'rescale is missing'
try 1 'a missing rescale of l' 's/rescale \* l +/l +/' 'rescale is missing'
try 1 'an unguarded load in the tail' 's/row < shape.seq ? from/true ? from/' \
  'overrun.* reads element .*last tile is not guarded'
try 1 'an unguarded store in the tail' 's/row >= shape.seq || //' \
  'overrun.* writes element .* of o .*last tile is not guarded'
try 1 'an unguarded score in the tail' 's/key >= shape.seq || //' 'O is.*last tile is not guarded'
try 1 'a tail that is left unloaded' 's/to\[threadIdx.y\]\[c\] =/if (row < shape.seq) &/; s/first_key = 0; first_key < key_end; first_key += tile/first_key = (key_end - 1) \/ tile * tile; first_key >= 0; first_key -= tile/' \
  'partial tile.*a part of V that nobody wrote'
try 1 'a grid that is rounded down' 's/(seq + tile - 1)/seq/' 'not written at head 0, row 64'
try 1 'a maximum that starts at 0' 's/m = -INFINITY, l/m = 0, l/' 'very negative.*start at -inf'
try 1 'no maximum' 's/fmaxf(m, row_max(s))/0/' 'large scores.*overflowed'
try 1 'a mask that is off by one' 's/key > row/key > row + 1/' 'causal mask is wrong'
try 1 'LSE in base 2' 's/logf(l)/log2f(l)/' 'only LSE'
try 1 'one head for all' 's/size_t(blockIdx.y)/0/; s/tile, heads)/tile, 1)/' 'several heads'
try 1 'a kernel that is always causal' 's/scale, causal}/scale, true}/' 'declare it with --mask causal\.'
try 1 'a scale of its own' 's/shape.scale \* dot/rsqrtf(shape.dim) * dot/' 'Use the one that is'
try 1 'blocks that share an element' 's/lse\[row_index(row, shape)\] = m/lse[y] = row/' 'another block'
try 1 'a small shared array' 's/float\[tile\]\[max_dim + 1\]/float[tile - 1][17]/' \
  'overrun.*shared array is too small'
try 1 'too much shared memory' 's/max_dim + 1\]/300]/' 'limit is 48 KB'
try 1 'too many threads' 's/threads(tile, tile)/threads(64, 64)/' '1024 threads'
try 1 'a write to an input' 's/  store(o, O/  store((float*)q, O/' 'input is changed'
try 1 'a read on the host' 's/assert(dim <= max_dim)/if (q[0] > 9) return/' 'Host code uses q'
try 1 'an endless loop' 's/step \*= 2/step *= 1/' 'did not finish in 1 s.*never ends' --time-limit 1
try 1 'a block that waits for a later one' \
  's/  load(Q, q/while (std::isnan(((volatile float*)lse)[shape.seq - 1])) {} &/' \
  'did not finish in 1 s.*last seen at my.cu:[0-9]+.*waits for another block' --time-limit 1
try 1 'an endless loop on the host' 's/assert(dim <= max_dim)/for (volatile int x = 1; x;) {}/' \
  'did not finish in 1 s.*never ends' --time-limit 1
try 1 'a crash' 's/  P\[y\]\[x\] = p;/*(volatile float*)size_t(8 + x) = p;/' \
  'crashed.*last seen at my.cu:[0-9]+'
try 1 'exit(0)' 's/assert(dim <= max_dim)/exit(0)/' 'called exit\(0\)'
try 1 'a traffic budget' '' '279552 bytes of traffic' --forward-budget 279551
try 1 'a budget for bank conflicts' 's/max_dim + 1\]/max_dim]/' 'most at my.cu.*Pad or swizzle' \
  --conflict-budget 10000
# K and V are 256 sectors each, read by 16 blocks. Q and O are 256 each, and LSE is stored in pairs.
try 1 'a budget for sectors' '' '8832 sectors of traffic' --sector-budget 0
# Each of the 16 blocks has 16 steps, with two barriers in each.
try 1 'a budget for barriers' '' '512 barriers, and the budget' --barrier-budget 0
# Under the mask, 136 of the 256 tiles of K and V are read.
try 1 'a budget for the causal mask' '' 'has 57% as much traffic' --causal-budget 0
try 1 'no mma' '' 'ran no mma' --needs-mma
try 2 'a compile error' 's/expf(s - new_m);/expf(s - new_m)/' 'my.cu:[0-9]+:.*does not compile'
try 2 'a name that is missing' 's/  P\[y\]\[x\] = p;/__match_any_sync(~0U, x);/' \
  'does not have __match_any_sync \(my.cu:[0-9]+\)'
try 2 'a header that is missing' 's|<cmath>|<cub/cub.cuh>|' 'does not have <cub/cub.cuh> \(my.cu:[0-9]+\)'
try 2 'another signature' 's/void forward(/&int batch, /' 'must define'
try 2 'a bad option' '' 'give a whole number' --seq 0
try 2 "PyTorch's header" 's|<cmath>|<torch/extension.h>|' 'torch/extension.h> \(my.cu:[0-9]+\).*Remove.*#ifdef'
try 2 'an instruction that is missing' 's/  P\[y\]\[x\] = p;/asm("tcgen05.fence::after_thread_sync;");/' \
  'tcgen05.*my.cu:[0-9]+'
header=kernel.cuh try 1 'a race in a header' '/the tiles are whole/d' 'A race.*kernel.cuh:[0-9]+'
try 1 'a race after a comment' '/a row of P is/d; s|__shared__ Weights P;|/* */ &|' 'A race.* of P '
try 1 'a shuffle in place of __syncwarp' 's/__syncwarp(); .*a row of P.*/__shfl_sync(~0U, p, 0);/' 'A race.* of P '
try 2 'atomicMax on a float' 's/  P\[y\]\[x\] = p;/atomicMax(\&P[y][x], p);/' 'my.cu:[0-9]+:.*atomicMax'
try 1 'more threads than the launch bounds' 's/__global__ void attend/__launch_bounds__(128) &/' '__launch_bounds__'
try 1 'a block of seq threads' 's/^void forward/__global__ void idle() {}\n&/; s/  attend<<</idle<<<1, seq>>>(); &/' \
  'FAIL  a long sequence.*1024 threads'
try 1 'head & 1 as the head' 's/size_t(blockIdx.y)/size_t(blockIdx.y \& 1)/' 'FAIL  several heads'
try 1 'a maximum that starts at -1e4' 's/m = -INFINITY, l/m = -1e4, l/' 'FAIL  the lowest.*start at -inf[^-]*-inf\. $'
try 1 'the same, with a guard and no LSE' 's/m = -INFINITY, l = 0/m = -1e5, l = 1e-9/; /logf(l)/d' \
  'FAIL  the lowest.*O is wrong.*all zero'
try 1 'a mask value of -100' 's/return -INFINITY/return -100/' 'FAIL  very negative'
try 1 'a causal mask value of -1e5, and no LSE' \
  's/  if (key >= shape.seq ||/if (shape.causal \&\& key > row) return -1e5; &/; /logf(l)/d' \
  'FAIL  causal, with the lowest.*hidden key must score -inf'
try 1 'a result that is cached' \
  's/  attend<<<.*;/static float* last; static const float* seen; const size_t n = 4 * heads * seq * dim; if (seen != q) { & cudaMalloc(\&last, n); cudaMemcpy(last, o, n, cudaMemcpyDefault); } seen = q; cudaMemcpy(o, last, n, cudaMemcpyDefault);/; /logf(l)/d' \
  'FAIL  a second call.*keeps something between calls'
try 1 'a buffer that is never cleared' \
  's/^struct Shape/__device__ float sums[1 << 16]; &/; s/= factor \* from.i./= sums[row_index(row, shape) * shape.dim + c] += factor * from[i]/' \
  'FAIL  a second call.*clear in every call'
try 1 'an LSE that is written only sometimes' 's/x == 0 && row/!shape.causal \&\& &/' 'lse was not written'
try 1 'an output that is added to' 's/= m + logf/+= m + logf/' 'LSE.*clear whatever you add to'
try 1 'an input that the host changes' 's/  attend<<<.*;/& cudaMemset((float*)k, 0, 4);/' 'It changed k'
try 1 'a misaligned vector' 's/  load(Q, q/*(float4*)Q = *(float4*)(q + 2); &/' \
  'misaligned.*16 bytes at once'
try 1 'a shuffle in a branch' 's/x += __shfl/if (threadIdx.x < step) &/' 'not all lanes.*only some threads'
try 1 'scratch that is freed early' 's/  attend<<</cudaMalloc(\&lse, 1 << 20); cudaFree(lse); &/' 'After cudaFree'
try 1 'a copy from support/gpu/ that is not waited for' \
  '1s|.*|#include "support/gpu/gpu.cuh"|; s/max_dim + 1\]/max_dim]/; s/load(V, v, first_key, shape)/if (x < 4) flash::emulated::copy_async(\&V[y][4 * x], v)/' \
  ' of V .*wait is missing.*cp.async'

# The kernel has 25 KB of static shared memory.
opt_in() { echo "s/  attend<<</cudaFuncSetAttribute($1, cudaFuncAttributeMaxDynamicSharedMemorySize, $2); &/"; }
try 1 'static and dynamic shared memory over 48 KB' 's/threads, 0/threads, 30000/' '48 KB.*cudaFuncSetAttr'
try 1 'static and dynamic shared memory over 227 KB' "$(opt_in attend 220000); s/threads, 0/threads, 220000/" '227 KB'
try 1 'an opt-in for another kernel' \
  "s/^void forward/__global__ void idle() {}\n&/; $(opt_in idle 60000); s/threads, 0/threads, 60000/" 'cudaFuncSetAttr'
try 1 'too little dynamic shared memory' \
  's/__shared__ Weights P/extern __shared__ float P[][tile]/; s/O, P, V/O, *(Weights*)P, V/; s/threads, 0/threads, 256/' 'asks for too little'

summarise
