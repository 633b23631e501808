#include "support/cli/folder.h"

#include <sys/file.h>

#include <csignal>
#include <cstring>
#include <filesystem>

#include "support/cli/progress.h"

namespace flash::cli {
namespace {

namespace fs = std::filesystem;

// ---- Names

// Capitals, _ and - do not matter: dO, d_o and do are the same.
std::string simplified(const std::string& word) {
  std::string letters;
  for (const unsigned char c : word) {
    if (c != '_' && c != '-') letters += char(std::tolower(c));
  }
  return letters;
}
std::string stem_of(const fs::path& file) { return simplified(file.stem()); }
std::string extension_of(const fs::path& file) { return simplified(file.extension()); }

// Whether `file` is what people also call `name`: Query.npy for q.npy, or grad_out.npy for do.npy.
bool stands_for(const std::string& file, const std::string& name) {
  static const std::vector<Texts> synonyms = {{"q", "query"},
                                              {"k", "key"},
                                              {"v", "value"},
                                              {"o", "out", "output"},
                                              {"y", "out", "output"},
                                              {"lse", "softmaxlse", "logsumexp"},
                                              {"cuseqlensq", "cuseqlens"},
                                              {"cuseqlensk", "cuseqlens"}};
  const bool gradient = name.starts_with('d');
  const std::string given = stem_of(file), tensor = stem_of(name).substr(gradient ? 1 : 0);
  Texts words = {tensor};
  for (const Texts& same : synonyms) {
    if (same[0] == tensor) words = same;
  }
  return std::ranges::any_of(words, [&](const std::string& word) {
    if (!gradient) return given == word;
    return given == "d" + word || given == "grad" + word || given == word + "grad";
  });
}

bool is_among(const std::string& file, const Texts& names) {
  return std::ranges::any_of(names, std::bind_front(stands_for, file));
}

// The files that are not hidden, in order.
Texts files_in(const std::string& folder, std::error_code& error) {
  Texts files;
  for (const auto& entry : fs::directory_iterator(folder, error)) {
    const std::string file = entry.path().filename();
    if (!file.starts_with('.')) files.push_back(file);
  }
  std::ranges::sort(files);
  return files;
}

// Waits its turn at the folder: readers share it, and a writer has it alone.
File lock(const std::string& folder, int kind) {
  File held(std::fopen((folder + "/.").c_str(), "r"), std::fclose);
  if (held) flock(fileno(held.get()), kind);
  return held;
}

// ---- Writing

[[noreturn]] void cannot_write(const std::string& path, int error) {
  give_up("cannot write ", path, ": ", std::strerror(error),
          "; give --out a folder that is writable and has room");
}

std::atomic<int> pending_signal = 0;

void handle_signals(void (*handler)(int)) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    if (std::signal(signal, handler) == SIG_IGN) std::signal(signal, SIG_IGN);  // as under nohup
  }
}

// Files under temporary names. While this lives, Ctrl-C or `kill` only stops the writing. The
// signal takes effect afterwards, when the files that were not renamed have been removed.
struct Drafts {
  std::vector<std::pair<std::string, std::string>> names;  // temporary, and final

  Drafts() {
    handle_signals([](int signal) { pending_signal = signal; });
  }
  ~Drafts() {
    for (const auto& [temporary, path] : names) std::remove(temporary.c_str());
    handle_signals(SIG_DFL);
    if (pending_signal) std::raise(pending_signal);
  }
};

// An earlier run's gradients would pass for this one's, and are not ours to delete.
void refuse_to_mix(const std::vector<Slot>& slots, const std::string& folder) {
  Texts unwritten, stale;
  for (const Slot& slot : slots) {
    if (slot.is_output() && !slot.tensor.view.data) unwritten.push_back(slot.file);
  }
  std::error_code error;
  for (const std::string& file : files_in(folder, error)) {
    if (extension_of(file) == ".npy" && is_among(file, unwritten)) stale.push_back(file);
  }
  if (stale.empty()) return;
  refuse("--out ", folder,
         ": only the forward runs, and these files are from an earlier run: ", join(stale),
         "; remove them, or give another folder");
}

}  // namespace

Dims Form::dims(const Slot& slot) const {
  const Shape shape = slot.tensor.shape;
  if (slot.is_lse()) return {shape.begin() + (packed ? 1 : 0), shape.end() - 1};
  Dims dims;
  for (const int axis : axes_of(layout)) dims.push_back(shape[axis]);
  for (; std::ssize(dims) > rank; dims.erase(dims.begin())) dims[1] *= dims[0];
  return dims;
}

Folder::Folder(const std::string& flag, const std::string& path, const Texts& wanted,
               const Texts& tolerated)
    : path_(path), lock_(lock(path, LOCK_SH)) {
  const std::string whose = flag + " " + path + ": ";
  std::error_code error;
  const Texts files = files_in(path, error);
  if (error == std::errc::not_a_directory && extension_of(path) == ".npz") {
    refuse(whose, "give a folder; ", how_to_unpack(path, path.substr(0, path.rfind('.'))));
  }
  if (error) {
    const bool denied = error == std::errc::permission_denied;
    throw Failure(denied ? Exit::machine_error : Exit::bad_input, whose, error.message(),
                  "; give a folder of .npy files");
  }

  Texts strays, unread, other_formats;
  std::string unpacking;
  for (const std::string& file : files) {
    const std::string extension = extension_of(file);
    if (extension == ".npy") {
      (is_among(file, wanted)      ? files_
       : is_among(file, tolerated) ? unread
                                   : strays)
          .push_back(file);
    } else if (extension == ".npz") {
      unread.push_back(file);
      unpacking = "; " + how_to_unpack(path + "/" + file, path);
    } else if (extension == ".pt" || extension == ".pth" || extension == ".safetensors") {
      other_formats.push_back(file);
    }
  }
  if (!strays.empty()) {
    refuse(whose, join(strays), " would be ignored; move it away, or name it one of ",
           join(wanted));
  }
  for (const std::string& file : other_formats) {
    for (const std::string& name : wanted) {
      if (!stands_for(file, name) || has(name)) continue;
      refuse(whose, file, " would be ignored; save it as ", name, " with numpy.save");
    }
  }
  if (!unread.empty()) unread_ = flag + " does not read " + join(unread) + unpacking;
}

std::string Folder::spelling(const std::string& name) const {
  Texts found;
  for (const std::string& file : files_) {
    if (stands_for(file, name)) found.push_back(file);
  }
  if (found.size() > 1) refuse(path_, ": ", join(found), " all mean ", name, "; keep one");
  return found.empty() ? "" : found[0];
}

NpyFile Folder::open(const std::string& name) const {
  if (has(name)) return NpyFile(path_ + "/" + spelling(name));
  refuse(path_, "/", name, " is missing: save it there with numpy.save",
         unread_.empty() ? "" : "; ", unread_);
}

bool Folder::is(const std::string& path) const {
  std::error_code error;  // if there is no such path
  return fs::equivalent(path_, path, error);
}

void prepare_output(const std::vector<Slot>& slots, const std::string& folder) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error) cannot_write(folder, error.value());
  if (access(folder.c_str(), W_OK | X_OK) != 0) cannot_write(folder, errno);
  refuse_to_mix(slots, folder);
}

// No file appears under its final name until all are complete.
void save(const std::vector<Slot>& slots, Form form, const std::string& folder) {
  const File alone = lock(folder, LOCK_EX);
  refuse_to_mix(slots, folder);  // another run may have written since `prepare_output`
  Drafts drafts;
  for (const Slot& slot : slots) {
    if (!slot.is_output() || !slot.tensor.view.data) continue;
    start_step("writing " + slot.file);
    const std::string path = concat(folder, "/", slot.file);
    const std::string temporary = concat(folder, "/.", slot.file, ".", getpid(), ".part");
    drafts.names.emplace_back(temporary, path);
    const File file(std::fopen(temporary.c_str(), "wb"), std::fclose);
    const bool written = file && write_npy(file.get(), slot.tensor, slot.layout_given(form.layout),
                                           form.dims(slot), pending_signal);
    if (!written || std::fflush(file.get()) || fsync(fileno(file.get()))) cannot_write(path, errno);
    if (fs::is_directory(path)) cannot_write(path, EISDIR);
  }
  for (const auto& [temporary, path] : drafts.names) {
    if (std::rename(temporary.c_str(), path.c_str()) != 0) cannot_write(path, errno);
  }
}

}  // namespace flash::cli
