// Runs of instructions that records make of a norm's and a gate's gradient, and of RoPE. In a large
// program they cost more than its memory does, so the host replaces each by a product with a
// function of its own.
#pragma once

#include <cstring>

#include "gpu/layers/interpreter.cuh"

namespace fb::layers::interpreter {

// Further functions of a MUL's operand. The norm's takes the whole row, and its constant is eps.
// The sines turn pairs, with the cosines that the next instruction has.
enum Slope : uint8_t { kSiluSlope = 64, kNormSlope, kSines };

class Idioms {
 public:
  fb_instruction code[FB_MOST_INSTRUCTIONS];
  int count;

  Idioms(const fb_program& program, const fb_instruction* given)
      : count(program.count), cols_(program.shape[3]) {
    memcpy(code, given, count * sizeof *code);
    for (int i = 0; i < count; i++)
      if (code[i].opcode == FB_OP_STORE && code[i].place == FB_SLOT) fold_silu(i), fold_norm(i);
    for (int i = 1; i < count; i++)
      if (code[i].opcode == FB_OP_TURN) fold_rope(i);
  }

 private:
  // An operand is 'x', always the same array; '*' for any array; a slot's capital letter; 'a' for
  // the accumulator; or '0' for only a constant. A constant of NAN matches any.
  struct Word {
    int opcode;
    char operand;
    float constant = 0;
    int function = FB_IDENTITY;
  };

  int cols_, slots_['Z' - 'A' + 1];
  const fb_strided* x_;

  static bool is_same(const fb_strided& a, const fb_strided& b) {
    return a.address == b.address && a.element == b.element &&
           !memcmp(a.strides, b.strides, sizeof a.strides);
  }

  void forget() { x_ = nullptr, memset(slots_, -1, sizeof slots_); }

  bool has_operand(const fb_instruction& now, char operand) {
    if (operand == '0' || operand == 'a')
      return now.place == (operand == '0' ? FB_ZERO : FB_ACCUMULATOR);
    if (operand == '*') return now.place == FB_ARRAY;
    if (operand == 'x')
      return now.place == FB_ARRAY && is_same(now.array, *(x_ = x_ ? x_ : &now.array));
    if (now.place != FB_SLOT) return false;
    int& slot = slots_[operand - 'A'];
    for (int other : slots_)
      if (slot < 0 && other == now.index) return false;
    return (slot = slot < 0 ? now.index : slot) == now.index;
  }

  // Only the last instruction may round.
  template <int kCount>
  bool matches(int first, const Word (&words)[kCount]) {
    if (first < 0 || first + kCount > count) return false;
    for (int i = 0; i < kCount; i++) {
      const fb_instruction& now = code[first + i];
      const Word& word = words[i];
      if (now.opcode != word.opcode || now.function != word.function ||
          (now.constant != word.constant && word.constant == word.constant) ||
          (now.rounding != FB_FLOAT32 && i + 1 < kCount) || !has_operand(now, word.operand))
        return false;
    }
    return true;
  }

  bool is_unread(char operand, int from) const {
    for (const fb_instruction* now = code + from; now < code + count; now++)
      if (now->place == FB_SLOT && now->index == slots_[operand - 'A'])
        return now->opcode == FB_OP_STORE;
    return true;
  }

  void erase(int first, int length) {
    count -= length;
    memmove(code + first, code + first + length, (count - first) * sizeof *code);
  }

  void replace(int first, int length, Slope slope, float constant) {
    fb_instruction product = code[first + length - 1];
    product.place = FB_ARRAY, product.array = *x_;
    product.function = slope, product.constant = constant;
    code[first] = product;
    erase(first + 1, length - 1);
  }

  void fold_silu(int first) {
    constexpr Word kWords[] = {{FB_OP_STORE, 'G'},       {FB_OP_LOAD, 'x', 0, FB_SIGMOID},
                               {FB_OP_SUB_FROM, '0', 1}, {FB_OP_MUL, 'x'},
                               {FB_OP_ADD, '0', 1},      {FB_OP_MUL, 'x', 0, FB_SIGMOID},
                               {FB_OP_MUL, 'G'}};
    forget();
    if (matches(first, kWords) && is_unread('G', first + 7)) replace(first, 7, kSiluSlope, 0);
  }

  // x is read again after its turn, from an array or from the slot G.
  void fold_rope(int turn) {
    const bool is_kept = code[turn - 1].opcode == FB_OP_STORE;
    const char x = is_kept ? 'G' : 'x';
    const Word head[] = {{is_kept ? FB_OP_STORE : FB_OP_LOAD, x}};
    const Word rest[] = {
        {FB_OP_MUL, '*'}, {FB_OP_STORE, 'S'}, {FB_OP_LOAD, x}, {FB_OP_MUL, '*'}, {FB_OP_ADD, 'S'}};
    const int first = turn - is_kept, end = turn + 6;
    forget();
    if (!first || !matches(turn - 1, head) || !matches(turn + 1, rest) ||
        code[turn - 1].rounding != FB_FLOAT32 || !is_unread('S', end) ||
        (is_kept && !is_unread('G', end)))
      return;
    const int precision = is_kept ? code[first - 1].rounding : x_->element;
    if (code[turn].rounding != FB_FLOAT32 && code[turn].rounding != precision) return;
    fb_instruction sines = code[turn + 1], cosines = code[turn + 4];
    sines.function = kSines, cosines.rounding = code[end - 1].rounding;
    code[first] = sines, code[first + 1] = cosines;
    erase(first + 2, end - first - 2);
  }

  // U has the normalised x, from further up. `first` follows what it points to.
  void fold_norm(int& first) {
    const float mean = float(1.0 / cols_);
    const Word words[] = {
        {FB_OP_STORE, 'G'},     {FB_OP_MUL, 'U'},      {FB_OP_SUM, '0', mean},
        {FB_OP_STORE, 'S'},     {FB_OP_LOAD, 'U'},     {FB_OP_MUL, 'S'},
        {FB_OP_STORE, 'S'},     {FB_OP_LOAD, 'G'},     {FB_OP_SUB, 'S'},
        {FB_OP_STORE, 'S'},     {FB_OP_LOAD, 'x'},     {FB_OP_MUL, 'x'},
        {FB_OP_SUM, '0', mean}, {FB_OP_ADD, '0', NAN}, {FB_OP_LOAD, 'a', 0, FB_RSQRT},
        {FB_OP_MUL, 'S'}};
    constexpr int kLength = sizeof words / sizeof *words;
    forget();
    if (!matches(first, words) || !is_unread('G', first + kLength) ||
        !is_unread('S', first + kLength))
      return;
    const float eps = code[first + 13].constant;
    int made = first - 1;
    for (; made >= 0 && !has_operand(code[made], 'U'); made--)
      if (code[made].opcode == FB_OP_STORE && code[made].place == FB_ARRAY &&
          code[made].array.address == x_->address)
        return;
    const Word head[] = {{FB_OP_LOAD, 'x'}, {FB_OP_NORM, '0', eps}, {FB_OP_STORE, 'U'}};
    if (!matches(made - 2, head)) return;
    replace(first, kLength, kNormSlope, eps);
    const fb_instruction& next = code[made + 1];
    if (next.opcode == FB_OP_LOAD && next.place != FB_ACCUMULATOR && is_unread('U', made + 1))
      erase(made - 2, 3), first -= 3;
  }
};

template <int kWidth>
FB_DEVICE void apply_silu_slope(float (&values)[kWidth]) {
#pragma unroll
  for (float& x : values) {
    const float sigmoid = __fdividef(1, 1 + quick_exp2(-kLog2e * x));
    x = fmaf(1 - sigmoid, x, 1) * sigmoid;
  }
}

// From the gradient of a normalised row to that of x. The whole block calls this together.
template <int kWidth>
FB_DEVICE void through_norm(float (&gradient)[kWidth], const float (&x)[kWidth], float eps,
                            bool counts, int row_threads, int cols, float (&first)[kLanes],
                            float (&second)[kLanes]) {
  float squares = 0, along = 0;
#pragma unroll
  for (int i = 0; i < kWidth; i++)
    squares = fmaf(x[i], x[i], squares), along = fmaf(gradient[i], x[i], along);
  squares = over_row<true>(counts ? squares : 0, row_threads, first);
  along = over_row<true>(counts ? along : 0, row_threads, second);
  const float factor = rsqrtf(__fdividef(squares, cols) + eps);
  along = __fdividef(along * factor, cols) * factor;
#pragma unroll
  for (int i = 0; i < kWidth; i++) gradient[i] = fmaf(-x[i], along, gradient[i]) * factor;
}

}  // namespace fb::layers::interpreter
