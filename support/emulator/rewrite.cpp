// A filter that turns preprocessed CUDA into C++. It changes five things, and moves no line:
//
//     kernel<<<grid, block>>>(x)       launcher([&](auto... a) { kernel(a...); }, grid, block)(x)
//     __shared__ float a[8];           static thread_local float (&a)[8] = SharedArray{"a"};
//     asm("text" : "=r"(x) : "f"(y))   run_asm(the decoded text, output(x), y)
//     __launch_bounds__(n) ... {       { enter_kernel(n);
//     int users_main() { ... }         int users_main() { throw; }
//
// What is malformed stays as it is, for the compiler to report.
#include <cctype>
#include <cstdio>
#include <string>
#include <vector>

namespace {

using std::string;

struct Token {
  string space;  // what comes before it, with any line markers and pragmas
  string text;   // a word, a literal, or one other character
  bool is_in_system_header, is_users;
};
std::vector<Token> tokens;
const string ours = " ::flash::emulated::";

bool is_word_character(char c) { return std::isalnum(c & 0xff) || c == '_' || (c & 0x80) != 0; }

size_t end_of_token(const string& source, size_t start) {
  size_t end = start;
  const bool is_number = std::isdigit(source[start] & 0xff);
  while (is_word_character(source[end]) || (is_number && source[end] == '\'')) ++end;
  if (end > start && source[end - 1] == 'R' && source[end] == '"') {
    const string closing = ")" + source.substr(end + 1, source.find('(', end) - end - 1) + '"';
    return std::min(source.find(closing, end), source.size()) + closing.size();
  }
  if (end > start) return end;
  if (source[start] != '"' && source[start] != '\'') return start + 1;
  for (++end; end < source.size() && source[end] != source[start] && source[end] != '\n';) {
    end += source[end] == '\\' ? 2 : 1;
  }
  return end + 1;
}

void read_tokens(const string& source) {
  bool is_system = false, is_users = false;  // only our own files have relative paths
  for (size_t at = 0, space = 0; at < source.size();) {
    if (source[at] == '#') {
      const string line = source.substr(at, source.find('\n', at) - at);
      if (line[1] == ' ') is_system = line.find(" 3", line.rfind('"')) != string::npos;
      if (line[1] == ' ') is_users = line.find("\"/") != string::npos;
      at += line.size();
    } else if (std::isspace(source[at] & 0xff)) {
      ++at;
    } else {
      const size_t end = end_of_token(source, at);
      tokens.push_back(
          {source.substr(space, at - space), source.substr(at, end - at), is_system, is_users});
      space = at = end;
    }
  }
}

// Whether token i is one of these, which have a space on either side.
bool is(size_t i, const string& choices) {
  return i < tokens.size() && choices.find(" " + tokens[i].text + " ") != string::npos;
}
bool is_word(size_t i) { return i < tokens.size() && is_word_character(tokens[i].text[0]); }
bool is_three(size_t i, const char* c) { return is(i, c) && is(i + 1, c) && is(i + 2, c); }

// The bracket that pairs with token i, looking forwards or backwards. Any other token is its own.
size_t partner(size_t i, int step = 1) {
  for (int depth = 0; i < tokens.size(); i += step) {
    depth += is(i, " ( [ { ") - is(i, " ) ] } ");
    if (depth * step <= 0) break;
  }
  return i;
}

// The first of `choices` from token i on that is outside all brackets.
size_t find(size_t i, const string& choices) {
  while (i < tokens.size() && !is(i, choices)) i = partner(i) + 1;
  return i;
}

// Removes tokens `first` to `last`, and returns their text.
string take(size_t first, size_t last) {
  string text;
  for (size_t i = first; i <= last && i < tokens.size(); ++i) {
    text += (tokens[i].space.empty() ? "" : " ") + tokens[i].text;
    tokens[i].text.clear();
  }
  return text;
}

// Where the kernel's name starts, in `space::kernel<T>` or `(*kernels)[i]`, given its last token.
size_t start_of_callee(size_t i) {
  if (is(i, " ) ")) return partner(i, -1);
  if (is(i, " ] ")) return start_of_callee(partner(i, -1) - 1);
  for (int depth = 0; i < tokens.size() && (depth > 0 || is(i, " > ")); i = partner(i, -1) - 1) {
    depth += is(i, " > ") - is(i, " < ");
  }
  if (is(i - 1, " template ")) --i;
  if (is(i - 1, " . ")) return start_of_callee(i - 2);
  if (!(is(i - 1, " : ") && is(i - 2, " : ")) && !(is(i - 1, " > ") && is(i - 2, " - "))) return i;
  const bool has_scope = (is_word(i - 3) && !is(i - 3, " return else ")) || is(i - 3, " > ");
  return has_scope ? start_of_callee(i - 3) : i - 2;
}

void rewrite_launch(size_t i) {
  const size_t start = start_of_callee(i - 1);
  size_t end = find(i, " > ; ");
  while (is(end, " > ") && !(is_three(end, " > ") && is(end + 3, " ( "))) {
    end = find(end + 1, " > ; ");
  }
  if (start >= i || !is(end, " > ")) return;
  for (size_t n = end + 3, last = partner(n); n < last; ++n) {
    if (is(n, " __null ")) tokens[n].text = "nullptr";  // as an `auto`, NULL would be a long
  }
  take(i, i + 2);
  take(end, end + 2);
  tokens[start].text.insert(0, ours + "launcher([&](auto... arguments_) { ");
  tokens[i].text = "(arguments_...); }, ";
  tokens[end].text = ")";
}

void rewrite_shared(size_t keyword) {
  size_t i = keyword;
  while (i > 0 && !is(i - 1, " ; { } : ")) --i;
  const size_t end = find(keyword, " ; ");
  size_t name = keyword;
  for (int depth = 0; i <= end && i < tokens.size(); i = partner(i) + 1) {
    if (is(i, " __attribute__ alignas ")) take(i, partner(i + 1));
    if (is(i, " extern static ")) take(i, i);
    depth += is(i, " < ") - is(i, " > ");
    if (is_word(i)) name = i;
    if (depth > 0 || !is(i, " , ; ")) continue;
    tokens[i].text.insert(0, " =" + ours + "SharedArray{\"" + tokens[name].text + "\"}");
    tokens[name].text =
        is(name + 1, " [ ") ? "(&" + tokens[name].text + ")" : "&" + tokens[name].text;
  }
  tokens[keyword].text = "static thread_local";
}

void rewrite_asm(size_t keyword) {
  size_t open = keyword + 1;
  while (is(open, " volatile __volatile__ __volatile inline ")) ++open;
  const size_t close = partner(open);
  if (!is(open, " ( ") || !is(close, " ) ")) return;
  const size_t colon = find(open + 1, " : ) ");
  take(keyword, open);
  const string text = take(open + 1, colon - 1);
  int section = 0, outputs = 0, operands = 0;
  for (size_t i = colon; i < close; i = partner(i) + 1) {
    section += is(i, " : ");
    if (is(i, " ( ")) continue;
    take(i, i);
    if (!is(i + 1, " ( ")) continue;
    tokens[i].text = section == 1 ? "," + ours + "output" : ", ";
    outputs += section == 1;
    ++operands;
  }
  tokens[keyword].text = ours + "run_asm([] { static" + ours + "Asm site_ = {{}, " + text + ", " +
                         std::to_string(outputs) + ", " + std::to_string(operands) +
                         "}; return &site_; }()";
  if (text.find_first_not_of(" \"") != string::npos) return;
  take(keyword, close);  // an empty one only restrains the compiler
  tokens[keyword].text = "void()";
}

// The judge never calls the user's `main`, which may well need more of CUDA than the emulator has.
void empty_main(size_t name) {
  const size_t body = partner(name + 1) + 1;
  if (!is(body, " { ")) return;
  take(body + 1, partner(body) - 1);
  tokens[body].text = "{ throw;";
}

// Many kernels have a namespace `flash` too, whose names must not clash with ours.
void rename_users_namespace() {
  bool is_declared = false;
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (!tokens[i].is_users || tokens[i].text != "flash") continue;
    is_declared |= is(i - 1, " namespace ") && !is(i - 2, " using ");
    if (is_declared) tokens[i].text = "users_flash";
  }
}

}  // namespace

int main() {
  string source, bounds = "()";
  char buffer[1 << 16];
  while (const size_t n = std::fread(buffer, 1, sizeof buffer, stdin)) source.append(buffer, n);
  read_tokens(source);
  if (source.find("support/gpu/") == string::npos) rename_users_namespace();
  bool is_kernel = false;
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (tokens[i].is_in_system_header) continue;
    if (is(i, " users_main ")) empty_main(i);
    if (is(i, " asm __asm__ __asm ")) rewrite_asm(i);
    if (is(i, " __noinline__ ") && !is(i - 1, " ( , : ")) take(i, i);
    if (is(i, " __shared__ ")) rewrite_shared(i);
    if (is_three(i, " < ") && !is(i - 1, " operator ")) rewrite_launch(i);
    if (is(i, " __launch_bounds__ ")) bounds = take(i + 1, partner(i + 1));
    if (is(i, " __global__ __launch_bounds__ ")) {
      take(i, i);
      is_kernel = true;
    }
    if (is_kernel && is(i, " ( ")) i = partner(i);
    if (!is_kernel || !is(i, " { ; ")) continue;
    if (is(i, " { ")) tokens[i + 1].space.insert(0, ours + "enter_kernel" + bounds + ";");
    is_kernel = false;
    bounds = "()";
  }
  string result;
  for (const Token& token : tokens) result.append(token.space).append(token.text);
  return std::puts(result.c_str()) < 0;
}
