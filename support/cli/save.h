// --out: the results as .npy files, all of them or none.
#pragma once
#include <csignal>

#include "support/cli/load.h"

namespace flash::cli {

[[noreturn]] inline void cannot_write(const std::string& path, int error) {
  give_up("cannot write ", path, ": ", std::strerror(error),
          "; give --out a folder that is writable and has room");
}

inline std::atomic<int> pending_signal = 0;

inline void handle_signals(void (*handler)(int)) {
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

// Makes the folder, so that a bad one is refused before the work is done.
inline void prepare_output(const std::string& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) cannot_write(folder, error.value());
  if (access(folder.c_str(), W_OK | X_OK) != 0) cannot_write(folder, errno);
}

// No file appears under its final name until all are complete.
inline void save(std::span<const Slot> slots, Form form, const std::string& folder) {
  Drafts drafts;
  show_progress("writing the results");
  Texts stale;
  for (const Slot& slot : slots) {
    if (!slot.is_output()) continue;
    const std::string path = concat(folder, "/", slot.file);
    if (!slot.tensor.view.data) {
      if (std::filesystem::exists(path)) stale.push_back(slot.file);
      continue;
    }
    const std::string temporary = concat(folder, "/.", slot.file, ".", getpid(), ".part");
    drafts.names.emplace_back(temporary, path);
    const File file(std::fopen(temporary.c_str(), "wb"), std::fclose);
    const bool written = file && write_npy(file.get(), slot.tensor, slot.layout_given(form.layout),
                                           form.dims(slot), pending_signal);
    if (!written || std::fflush(file.get()) || fsync(fileno(file.get()))) cannot_write(path, errno);
    if (std::filesystem::is_directory(path)) cannot_write(path, EISDIR);
  }
  for (const auto& [temporary, path] : drafts.names) {
    if (std::rename(temporary.c_str(), path.c_str()) != 0) cannot_write(path, errno);
  }
  if (stale.empty()) return;
  print_message(concat("note: only the forward ran, so these files in ", folder,
                       " are from an earlier run: ", join(stale)));
}

}  // namespace flash::cli
