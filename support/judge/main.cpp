// judge FILE [OPTIONS]: exits with 0 if the file passed, 1 if it failed, and 2 if it could not be
// judged.
#include "support/judge/judge.h"

int main(int argc, char** argv) {
  const flash::Texts options(argv + std::min(argc, 2), argv + argc);
  flash_judge::Judge judge;
  return flash_judge::conclude(
      options, [&] { return judge.judge(argc > 1 ? argv[1] : "", options); },
      [&](bool passed, const std::string& error) { return judge.json(passed, error); });
}
