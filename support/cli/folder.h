// Folders of .npy files: finding those of --in and --check by name, and writing those of --out.
#pragma once
#include "support/cli/npy.h"
#include "support/cli/workload.h"

namespace flash::cli {

// How files arrange their tensors. Results take the form that the inputs have.
struct Form {
  Layout layout = Layout::bhsd;
  int rank = 4;  // with fewer axes, the leading ones are merged
  bool packed = false;

  Dims dims(const Slot& slot) const;
};

// While a Folder is open, no other run of flash changes its results.
class Folder {
 public:
  // Refuses any .npy that is neither wanted nor tolerated, because it is probably misspelt.
  Folder(const std::string& flag, const std::string& path, const Texts& wanted,
         const Texts& tolerated);

  // These take a wanted name, however the file itself spells it.
  bool has(const std::string& name) const { return !spelling(name).empty(); }
  NpyFile open(const std::string& name) const;

  bool is(const std::string& path) const;
  const std::string& unread() const { return unread_; }  // a sentence, or nothing

 private:
  std::string spelling(const std::string& name) const;

  std::string path_, unread_;
  File lock_;
  Texts files_;
};

// Makes the folder, so that a bad one is refused before the work is done.
void prepare_output(const std::vector<Slot>& slots, const std::string& folder);
// Writes all of the results or none.
void save(const std::vector<Slot>& slots, Form form, const std::string& folder);

}  // namespace flash::cli
