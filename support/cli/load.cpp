#include "support/cli/load.h"

#include "support/cli/progress.h"

namespace flash::cli {
namespace {

// ---- Shapes and values ----

[[noreturn]] void refuse_shape(const NpyFile& file, const std::string& wanted) {
  file.refuse("its shape is ", dims_text(file.dims()), ", but must be ", wanted);
}

// The file's axes, after as many 1s as it takes to make four.
Shape four_axes(const NpyFile& file, const std::string& wanted) {
  if (file.rank() > 4) refuse_shape(file, wanted);
  Shape shape = {1, 1, 1, 1};
  for (int n = 0; n < file.rank(); n++) shape[4 - file.rank() + n] = file.dims()[n];
  if (std::ranges::max(shape) > max_length) {
    file.refuse("an axis of ", dims_text(file.dims()), " is over the limit of ", max_length);
  }
  return shape;
}

Shape broadcast_to(const NpyFile& file, Shape full) {
  const std::string wanted = "one that broadcasts to " + dims_text({full.begin(), full.end()});
  const Shape shape = four_axes(file, wanted);
  for (int axis = 0; axis < 4; axis++) {
    if (shape[axis] != 1 && shape[axis] != full[axis]) refuse_shape(file, wanted);
  }
  return shape;
}

void require_dims(const NpyFile& file, const Dims& dims) {
  if (file.dims() != dims) refuse_shape(file, dims_text(dims) + " to agree with the other files");
}

// Rounds a file's values to `dtype`, and refuses them if they overflow it or all become 0. Values
// below `exempt` do not count: a very low score only hides its key, so it may become -inf.
void read_floats(const NpyFile& file, void* to, Dtype dtype, bool transposed, double exempt) {
  with_type(dtype, [&]<class T>(T) {
    double largest = 0;
    const auto store = [&](int64_t n, double x) {
      static_cast<T*>(to)[n] = round_to<T>(float(x));
      if (std::isfinite(x) && x >= exempt && std::fabs(x) > std::fabs(largest)) largest = x;
    };
    file.read(store, transposed);
    const float rounded = to_float(round_to<T>(float(largest)));
    if (std::isfinite(rounded) && (rounded != 0 || largest == 0)) return;
    file.refuse("its largest value, ", largest, ", does not fit ", name_of(dtype), "; rescale it",
                dtype == Dtype::fp16 ? ", or give --dtype bf16 or fp32" : "");
  });
}

// Kernels are fastest along contiguous rows, so bhds is transposed on its way in.
Layout in_memory(Layout layout) { return layout == Layout::bhds ? Layout::bhsd : layout; }

Tensor load_tensor(Memory& memory, const NpyFile& file, Shape shape, Dtype dtype, Layout layout,
                   double exempt = -INFINITY) {
  if (!file.holds_floats())
    file.refuse("it must hold floats: save it as bfloat16, float16, 32 or 64");
  const Tensor tensor = memory.tensor(shape, dtype, in_memory(layout));
  if (!memory.dry()) read_floats(file, tensor.view.data, dtype, layout == Layout::bhds, exempt);
  return tensor;
}

// ---- Masks. The library trusts what ranges and cu_seqlens hold, so that is checked here. ----

View<const uint8_t> load_hidden(Memory& memory, const NpyFile& file, Shape scores) {
  return memory.array<uint8_t>(broadcast_to(file, scores), [&](uint8_t* data) {
    file.read([&](int64_t n, double x) {
      if (x != 0 && x != 1) {
        file.refuse("it holds ", x, ", but must be bool or 0/1; an additive mask goes in bias.npy");
      }
      data[n] = uint8_t(x);
    });
  });
}

View<const float> load_bias(Memory& memory, const NpyFile& file, Shape scores) {
  if (!file.holds_floats()) {
    file.refuse("it must hold floats; a bool or 0/1 mask goes in hidden.npy");
  }
  return memory.array<float>(broadcast_to(file, scores), [&](float* data) {
    read_floats(file, data, Dtype::fp32, /*transposed=*/false, lowest_fp16);
  });
}

View<const int32_t> load_indices(Memory& memory, const NpyFile& file, Shape shape) {
  if (!file.holds_integers()) file.refuse("it must hold integers: save it as int32 or int64");
  return memory.array<int32_t>(shape, [&](int32_t* data) {
    file.read([&](int64_t n, double x) {
      if (x < 0) file.refuse("it holds ", int64_t(x), ", but no index may be negative");
      data[n] = int32_t(std::min<double>(x, INT32_MAX));
    });
  });
}

void load_ranges(AttentionWorkload& w, const NpyFile& file) {
  Attention& p = w.p;
  const std::string wanted = concat("[", p.batch, " or 1, ", p.kv_heads, " or 1, ", p.seq_k,
                                    ", n], where n is 1 or 2 with --causal, and 2 or 4 without");
  const Shape shape = four_axes(file, wanted);
  const auto [batch, heads, keys, n] = shape;
  if (file.rank() % 2 != 0 || (batch != 1 && batch != p.batch) ||
      (heads != 1 && heads != p.kv_heads) || keys != p.seq_k ||
      (n != 2 && n != (p.causal ? 1 : 4))) {
    refuse_shape(file, wanted);
  }
  p.ranges = load_indices(w.memory, file, shape);
  p.range_columns = int(n);
}

const int32_t* load_starts(Memory& memory, const NpyFile& file, int tokens) {
  const Shape shape = four_axes(file, "[sequences + 1]");
  if (file.rank() != 1 || shape[3] < 2) refuse_shape(file, "[sequences + 1]");
  const int32_t* first = load_indices(memory, file, shape).data;
  if (memory.dry()) return first;
  const std::span starts(first, shape[3]);
  if (!std::ranges::is_sorted(starts)) {
    file.refuse("it falls, but must be a running total of lengths");
  }
  if (starts.front() != 0 || starts.back() != tokens) {
    file.refuse("it runs from ", starts.front(), " to ", starts.back(), ", but must run from 0 to ",
                tokens, ", the number of tokens");
  }
  return first;
}

void load_masks(AttentionWorkload& w, const Folder& folder, Form form) {
  auto& [memory, p, g] = w;
  if (folder.has("ranges.npy")) load_ranges(w, folder.open("ranges.npy"));
  if (folder.has("bias.npy")) p.bias = load_bias(memory, folder.open("bias.npy"), scores_of(p));
  if (!form.packed) return;
  const NpyFile rows = folder.open("cu_seqlens_q.npy"), keys = folder.open("cu_seqlens_k.npy");
  p.cu_seqlens_q = load_starts(memory, rows, p.seq);
  require_dims(keys, rows.dims());
  p.cu_seqlens_k = load_starts(memory, keys, p.seq_k);
  p.sequences = int(rows.dims()[0] - 1);
}

void generate_masks(AttentionWorkload& w, const Options& o) {
  Attention& p = w.p;
  if (o.mask->columns > 0) {
    if (p.ranges.data) refuse("give a --mask pattern or ranges.npy, not both");
    add_pattern(w, *o.mask, o.mask_sizes);
  }
  if (o.bias == RandomMask::none) return;
  if (p.bias.data) refuse("give --bias or bias.npy, not both");
  p.bias = random_bias(w.memory, o.bias, scores_of(p), o.seed);
}

// ---- The problem's sizes, and the form of its files ----

Shape shape_in(const NpyFile& file, Form form) {
  if (form.packed && file.rank() != 3) refuse_shape(file, "[tokens, heads, dim] with cu_seqlens");
  const char* wanted = "4-D, [batch·heads, seq, dim] or [seq, dim]";
  if (file.rank() < 2) refuse_shape(file, wanted);
  const Shape stored = four_axes(file, wanted);
  if (file.rank() != form.rank) refuse_shape(file, concat(form.rank, "-D to agree with q.npy"));
  Shape shape = {};
  for (int n = 0; n < 4; n++) shape[axes_of(form.layout)[n]] = stored[n];
  return shape;
}

// A flag may repeat what a file says, but not contradict it.
int agreed(const NpyFile& file, int64_t size, std::optional<int> flag, const char* name) {
  if (flag && flag != size) {
    file.refuse("its shape ", dims_text(file.dims()), " means ", name, " ", size, ", not ", *flag,
                "; drop the flag, or check --layout");
  }
  return int(size);
}

Dtype dtype_for(const Options& o, const NpyFile& first, const auto&... others) {
  const bool alike = ((others.nearest_dtype() == first.nearest_dtype()) && ...);
  return o.dtype.value_or(alike ? first.nearest_dtype() : Dtype::fp32);
}

// [batch·heads, seq, dim] is one batch, unless --batch or --heads splits it.
void split_batch(const Options& o, Shape& rows, Shape& keys) {
  const int64_t batch = o.batch.value_or(o.heads ? rows[1] / *o.heads : 1);
  if (batch == 0 || rows[1] % batch != 0 || keys[1] % batch != 0) return;  // it is refused later
  rows = {batch, rows[1] / batch, rows[2], rows[3]};
  keys = {batch, keys[1] / batch, keys[2], keys[3]};
}

// The shape of Q within [batch, seq, 3, heads, dim], or its flattened or packed forms.
Shape shape_within(const NpyFile& qkv, const Options& o, bool packed) {
  Dims d = qkv.dims();
  if (packed) d.insert(d.begin(), 1);
  if (d.size() == 3) {
    if (!o.heads) {
      qkv.refuse("give --heads, so that its last axis can be split into [3, heads, dim]");
    }
    const int64_t parts = int64_t{3} * *o.heads;
    if (d[2] % parts == 0) d = {d[0], d[1], 3, *o.heads, d[2] / parts};
  }
  if (d.size() != 5 || d[2] != 3 || std::ranges::max(d) > max_length) {
    refuse_shape(qkv, packed ? "[tokens, 3, heads, dim] with cu_seqlens"
                             : "[batch, seq, 3, heads, dim] or [batch, seq, 3·heads·dim]");
  }
  return {d[0], d[3], d[1], d[4]};
}

Form size_from_files(Attention& p, const Folder& folder, const Options& o) {
  const bool packed = folder.has("cu_seqlens_q.npy") || folder.has("cu_seqlens_k.npy");
  const bool joined = folder.has("qkv.npy");
  if ((packed || joined) && o.layout != Layout::bshd) {
    refuse(joined ? "qkv.npy" : "cu_seqlens", " fixes the order of the axes: drop --layout");
  }
  const auto open = [&](const char* name) {
    if (joined && folder.has(name)) refuse(o.in, "/qkv.npy: ", name, " is there too; keep one");
    return folder.open(joined ? "qkv.npy" : name);
  };
  const NpyFile q = open("q.npy"), k = open("k.npy"), v = open("v.npy");
  Form form = {o.layout, packed ? 3 : joined ? 4 : q.rank(), packed};
  if (!packed && form.rank < 4 && o.layout == Layout::bshd) form.layout = Layout::bhsd;
  Shape rows = joined ? shape_within(q, o, packed) : shape_in(q, form);
  Shape keys = joined ? rows : shape_in(k, form);
  if (!packed && form.rank == 3) split_batch(o, rows, keys);

  p.batch = agreed(q, rows[0], o.batch, "--batch");
  p.heads = agreed(q, rows[1], o.heads, "--heads");
  p.seq = agreed(q, rows[2], o.seq, "--seq");
  p.dim = agreed(q, rows[3], o.dim, "--dim");
  p.kv_heads = agreed(k, keys[1], o.kv_heads, "--kv-heads");
  p.seq_k = agreed(k, keys[2], o.seq_k, "--seq-k");
  p.dtype = dtype_for(o, q, k, v);
  if (const int64_t dim_v = joined ? p.dim : shape_in(v, form)[3]; dim_v != p.dim) {
    v.refuse("headdim != headdim_v (", p.dim, " and ", dim_v, "): V must have Q's head size");
  }
  if (p.dim > max_dim)
    q.refuse("its head size, ", p.dim, ", is over ", max_dim, "; check --layout");
  if (keys[0] != p.batch || keys[3] != p.dim || p.heads % p.kv_heads != 0) {
    refuse_shape(k, concat("like q.npy's ", dims_text(q.dims()), " in batch and head size, ",
                           "with heads that divide its heads; check --layout"));
  }
  return form;
}

Form size_from_files(Softmax& p, const Folder& folder, const Options& o) {
  const NpyFile x = folder.open("x.npy");
  const char* wanted = "[batch, heads, seq, seq_k]";
  if (x.rank() == 0) refuse_shape(x, wanted);
  const Shape shape = four_axes(x, wanted);
  p.batch = agreed(x, shape[0], o.batch, "--batch");
  p.heads = agreed(x, shape[1], o.heads, "--heads");
  p.seq = agreed(x, shape[2], o.seq, "--seq");
  p.seq_k = agreed(x, shape[3], o.seq_k, "--seq-k");
  p.dtype = dtype_for(o, x);
  return {Layout::bhsd, x.rank()};
}

// ---- Whole folders ----

// Q, K and V are views into the one array: it is a bshd tensor with three times the heads.
void load_joined(Memory& memory, Attention& p, const NpyFile& qkv) {
  const Shape all = {p.batch, int64_t{3} * p.heads, p.seq, p.dim};
  p.q = p.k = p.v = load_tensor(memory, qkv, all, p.dtype, Layout::bshd).input();
  const int64_t part = int64_t{p.heads} * p.dim * size_of(p.dtype);
  const int64_t step = memory.dry() ? part % 256 : part;  // a plan sees only the alignment
  p.k.data = static_cast<const char*>(p.q.data) + step;
  p.v.data = static_cast<const char*>(p.k.data) + step;
}

Folder open_folder(auto& w, const std::string& path, bool for_inputs) {
  Texts inputs, outputs;
  for (const Slot& slot : w.slots()) (slot.is_output() ? outputs : inputs).push_back(slot.file);
  if (is_attention<decltype(w.p)>) {
    inputs.insert(inputs.end(),
                  {"qkv.npy", "ranges.npy", "bias.npy", "cu_seqlens_q.npy", "cu_seqlens_k.npy"});
  }
  inputs.emplace_back("hidden.npy");
  return for_inputs ? Folder("--in", path, inputs, outputs)
                    : Folder("--check", path, outputs, inputs);
}

Loaded load_inputs(auto& w, Memory& memory, const Options& o) {
  const Folder folder = open_folder(w, o.in, /*for_inputs=*/true);
  const Form form = size_from_files(w.p, folder, o);
  for (const Slot& slot : w.slots()) {
    if (slot.is_output() || !folder.has(slot.file)) continue;
    const NpyFile file = folder.open(slot.file);
    const Shape shape = slot.tensor.shape;
    const Dims flat = {shape[0], shape[2], shape[1] * shape[3]};  // as dO may be, beside qkv.npy
    if (!folder.has("qkv.npy") || file.dims() != flat) require_dims(file, form.dims(slot));
    const bool scores = slot.file == "x.npy" && w.p.scale > 0;
    const double exempt = scores ? -1000.0 / w.p.scale : -INFINITY;  // exp(-1000) is 0
    slot.assign(load_tensor(memory, file, shape, w.p.dtype, form.layout, exempt));
  }
  if constexpr (is_attention<decltype(w.p)>) {
    if (folder.has("qkv.npy")) load_joined(memory, w.p, folder.open("qkv.npy"));
    load_masks(w, folder, form);
  }
  if (folder.has("hidden.npy")) {
    w.p.hidden = load_hidden(w.memory, folder.open("hidden.npy"), scores_of(w.p));
  }

  if (folder.unread().empty() || folder.is(o.check)) return {form};
  if (!w.memory.dry()) print_message("note: " + folder.unread());
  return {form, {}, {folder.unread() + ". Results there are not checked without --check " + o.in}};
}

// LSE may also have kept its reduced axis, or have its leading axes merged as the inputs' are.
bool is_lse_shape(const Dims& dims, const Slot& lse, Form form) {
  const auto [batch, heads, seq, one] = lse.tensor.shape;
  Dims kept = form.dims(lse);
  kept.push_back(one);
  return dims == kept || dims == (form.rank == 2 ? Dims{seq} : Dims{batch * heads, seq});
}

// Results are kept in fp32, so that rounding them to the dtype cannot hide an error. None of their
// values is refused: a wild one is for the check to find.
void load_candidates(auto& w, const Options& o, Loaded& loaded) {
  const Folder folder = open_folder(w, o.check, /*for_inputs=*/false);
  Texts absent;
  for (const Slot& slot : w.slots()) {
    if (!slot.is_output()) continue;
    Input& view = loaded.candidates.emplace_back().view;
    const bool possible = slot.role == Slot::output || has_backward(w.g);
    if (possible && !folder.has(slot.file)) absent.push_back(slot.file);
    if (!folder.has(slot.file)) continue;
    const NpyFile file = folder.open(slot.file);
    const char* source = is_attention<decltype(w.p)> ? "do.npy" : "dy.npy";
    if (!possible) file.refuse("a gradient cannot be checked without ", o.in, "/", source);
    if (!slot.is_lse() || !is_lse_shape(file.dims(), slot, loaded.form))
      require_dims(file, loaded.form.dims(slot));
    const Layout layout = slot.layout_given(loaded.form.layout);
    view = load_tensor(w.memory, file, slot.tensor.shape, Dtype::fp32, layout, INFINITY).input();
  }
  if (std::ranges::none_of(loaded.candidates, [](const Candidate& c) { return c.view.data; })) {
    refuse("--check ", o.check, " has no results: save any of ", join(absent), " there",
           folder.unread().empty() ? "" : "; ", folder.unread());
  }
  if (absent.empty()) return;
  loaded.notes.push_back(concat("Not in ", o.check, ", so not checked: ", join(absent)));
}

Loaded load_either(auto& w, const Options& o) {
  constexpr int default_heads = 8, default_seq = 1024, default_dim = 64;
  start_step("preparing the inputs");
  auto& p = w.p;
  p.batch = o.batch.value_or(1);
  p.heads = o.heads.value_or(default_heads);
  p.seq = o.seq.value_or(default_seq);
  p.seq_k = o.seq_k.value_or(p.seq);
  p.dtype = o.dtype.value_or(Dtype::bf16);
  p.scale = o.scale.value_or(p.scale);
  p.causal = o.causal;
  if constexpr (is_attention<decltype(w.p)>) {
    p.kv_heads = o.kv_heads.value_or(p.heads);
    p.dim = o.dim.value_or(default_dim);
    w.g.deterministic = o.deterministic;
  }

  Memory unread(/*dry=*/true);  // --show-mask needs the masks alone
  Loaded loaded = {{is_attention<decltype(w.p)> ? o.layout : Layout::bhsd}};
  if (!o.in.empty()) loaded = load_inputs(w, o.show_mask ? unread : w.memory, o);
  const Layout layout = in_memory(loaded.form.layout);
  if (o.in.empty() && !o.show_mask) add_random_inputs(w, o.seed, layout);
  if (o.check.empty() && !o.show_mask) add_outputs(w, layout);
  if (!o.check.empty()) load_candidates(w, o, loaded);

  if (o.hidden != RandomMask::none) {
    if (p.hidden.data) refuse("give --hidden or hidden.npy, not both");
    p.hidden = random_hidden(w.memory, o.hidden, scores_of(p), o.seed);
  }
  if constexpr (is_attention<decltype(w.p)>) {
    generate_masks(w, o);
    if (!o.scale) p.scale = float(1 / std::sqrt(p.dim));
  }
  return loaded;
}

}  // namespace

Loaded load(AttentionWorkload& w, const Options& options) { return load_either(w, options); }
Loaded load(SoftmaxWorkload& w, const Options& options) { return load_either(w, options); }

}  // namespace flash::cli
