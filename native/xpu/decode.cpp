// Decodes chosen rows of a weight, or all of them. An item takes one piece at a time.
#include "xpu/reader.hpp"

namespace fb {
namespace {

// Null `indices` stand for 0, 1, 2 and so on.
fb_status decode_rows(const fb_context* context, const fb_weight* weight, const void* indices,
                      int index_bytes, int64_t count, Rows<void> out) {
  constexpr int kSpan = 4 * kThreads;  // pieces to a work-group
  const Reader reader(*weight);
  const int64_t rows = weight->rows, per_row = fb_ceil_div(weight->cols, kPiece);
  const int64_t pieces = count * per_row;
  return for_groups<Levels>(
      context, fb_ceil_div(pieces, kSpan), [=](int64_t span, Item item, Levels& levels) {
        reader.fill(item, levels);
        const int64_t end = fb_min(pieces, (span + 1) * kSpan);
        for (int64_t at = span * kSpan + item.get_local_id(0); at < end; at += kThreads) {
          const int64_t position = at / per_row, col = (at - position * per_row) * kPiece;
          const int64_t row = !indices           ? position
                              : index_bytes == 4 ? static_cast<const int32_t*>(indices)[position]
                                                 : static_cast<const int64_t*>(indices)[position];
          Piece values;
          for (float& value : values) value = std::numeric_limits<float>::quiet_NaN();
          if (row >= 0 && row < rows) reader.read(levels, row, col, values);
          out.write(position, col, values);
        }
      });
}

}  // namespace
}  // namespace fb

fb_status fb_backend_dequantize(const fb_context* context, const fb_weight* weight, void* out,
                                fb_dtype dtype) {
  return fb::decode_rows(context, weight, nullptr, 0, weight->rows, {out, dtype, weight->cols});
}

fb_status fb_backend_embedding(const fb_context* context, const fb_weight* weight,
                               const void* indices, int index_bytes, int64_t count, void* out,
                               fb_dtype dtype) {
  return fb::decode_rows(context, weight, indices, index_bytes, count, {out, dtype, weight->cols});
}
